#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

#include "runtime/base/strings.h"
#include "text/jinja/value.h"

namespace cohort::jinja {
namespace {

// Parsing recurses about a dozen calls for each level, and evaluating a few for each of a tree's.
constexpr int kMaxNesting = 80;
constexpr int kMaxHeight = 200;

// From the loosest binding to the tightest.
enum Precedence { kOr, kAnd, kNot, kSum, kConcatenation, kProduct, kPower, kOperand };

}  // namespace

ExpressionParser::Level::Level(ExpressionParser& parser) : parser_(parser) {
  if (parser.depth_ == kMaxNesting) parser.Fail("the template nests too deeply");
  ++parser.depth_;
}

const Token& ExpressionParser::Peek(size_t ahead) const {
  return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::Take(Token::Kind kind, absl::string_view description) {
  if (Peek().kind != kind)
    Fail(absl::StrCat("expected ", description, " before '", Peek().text, "'"));
  return tokens_[next_++];
}

bool ExpressionParser::Sees(std::initializer_list<std::string_view> words, size_t ahead) const {
  const Token& token = Peek(ahead);
  return (token.kind == Token::kName || token.kind == Token::kSymbol) &&
         std::ranges::find(words, token.text) != words.end();
}

bool ExpressionParser::Accept(std::string_view word) {
  if (!Sees({word})) return false;
  ++next_;
  return true;
}

void ExpressionParser::Expect(std::string_view word) {
  if (!Accept(word))
    Fail(absl::StrCat("expected '", AbslView(word), "' before '", Peek().text, "'"));
}

void ExpressionParser::Fail(absl::string_view reason) const {
  throw Error("line ", Peek().line, ": ", reason);
}

Expression ExpressionParser::Node(Expression::Kind kind, std::string text, Expression first) const {
  Expression node = {kind, std::move(text)};
  Adopt(node, std::move(first));
  return node;
}

void ExpressionParser::Adopt(Expression& parent, Expression child) const {
  if (child.height == kMaxHeight) Fail("the expression nests too deeply");
  parent.height = std::max(parent.height, child.height + 1);
  parent.operands.push_back(std::move(child));
}

Expression ExpressionParser::Parse() {
  const Level level(*this);
  Expression result = ParseWithoutIf();
  while (Accept("if")) {
    result = Node(Expression::kConditional, "", std::move(result));
    Adopt(result, ParseWithoutIf());
    Adopt(result, Accept("else") ? Parse() : Expression());
  }
  return result;
}

Expression ExpressionParser::ParseTuple() {
  Expression first = Parse();
  if (!Sees({","})) return first;
  Expression tuple = Node(Expression::kTuple, "", std::move(first));
  while (Accept(",") && Peek().kind != Token::kClose && !Sees({")"})) Adopt(tuple, Parse());
  return tuple;
}

Expression ExpressionParser::ParseName() {
  return {Expression::kName, Take(Token::kName, "a name").text};
}

Expression ExpressionParser::ParseBinary(int level) {
  if (level == kOperand) return ParseFilters(ParseSigned());
  if (level == kNot) {
    if (!Accept("not")) return ParseComparison();
    const Level nested(*this);
    return Node(Expression::kNot, "", ParseBinary(kNot));
  }
  const auto sees_operator = [&] {
    switch (level) {
      case kOr:
        return Sees({"or"});
      case kAnd:
        return Sees({"and"});
      case kSum:
        return Sees({"+", "-"});
      case kConcatenation:
        return Sees({"~"});
      case kProduct:
        return Sees({"*", "/", "//", "%"});
      default:
        return Sees({"**"});
    }
  };
  const auto kind = level == kOr    ? Expression::kOr
                    : level == kAnd ? Expression::kAnd
                                    : Expression::kBinary;
  Expression result = ParseBinary(level + 1);
  while (sees_operator()) {
    result = Node(kind, tokens_[next_++].text, std::move(result));
    Adopt(result, ParseBinary(level + 1));
  }
  return result;
}

Expression ExpressionParser::ParseComparison() {
  const auto sees_operator = [&] {
    return Sees({"==", "!=", "<", "<=", ">", ">=", "in"}) || (Sees({"not"}) && Sees({"in"}, 1));
  };
  Expression first = ParseBinary(kSum);
  if (!sees_operator()) return first;
  Expression chain = Node(Expression::kComparison, "", std::move(first));
  while (sees_operator()) {
    std::string symbol = Accept("not") ? "not " : "";
    symbol += tokens_[next_++].text;
    Adopt(chain, Node(Expression::kBinary, std::move(symbol), ParseBinary(kSum)));
  }
  return chain;
}

Expression ExpressionParser::ParseSigned() {
  if (!Sees({"-", "+"})) return ParsePostfix(ParsePrimary());
  const Level level(*this);
  const std::string& sign = tokens_[next_++].text;
  return Node(Expression::kSign, sign, ParseSigned());
}

Expression ExpressionParser::ParseFilters(Expression subject) {
  while (Sees({"|", "is"})) {
    if (Accept("is")) {
      subject = ParseTest(std::move(subject));
      continue;
    }
    Expect("|");
    subject = Node(Expression::kFilter, ParseName().text, std::move(subject));
    if (Accept("(")) ParseArguments(subject);
  }
  return subject;
}

Expression ExpressionParser::ParseTest(Expression subject) {
  const bool negated = Accept("not");
  Expression test = Node(Expression::kTest, ParseName().text, std::move(subject));
  const Token::Kind next = Peek().kind;
  if (Accept("(")) {
    ParseArguments(test);
  } else if (next == Token::kString || next == Token::kNumber || Sees({"[", "{"}) ||
             (next == Token::kName && !Sees({"else", "or", "and"}))) {
    Adopt(test, ParsePostfix(ParsePrimary()));
  }
  if (negated) return Node(Expression::kNot, "", std::move(test));
  return test;
}

Expression ExpressionParser::ParsePostfix(Expression object) {
  while (true) {
    if (Accept("[")) {
      object = ParseSubscript(std::move(object));
    } else if (Accept("(")) {
      object = Node(Expression::kCall, "", std::move(object));
      ParseArguments(object);
    } else if (!Accept(".")) {
      return object;
    } else if (Peek().kind == Token::kNumber) {
      object = Node(Expression::kItem, "", std::move(object));
      Adopt(object, ParseNumber());
    } else {
      object = Node(Expression::kAttribute, ParseName().text, std::move(object));
    }
  }
}

Expression ExpressionParser::ParseSubscript(Expression object) {
  Expression result = Node(Expression::kItem, "", std::move(object));
  Adopt(result, Sees({":"}) ? Expression() : Parse());
  if (Accept(":")) {
    result.kind = Expression::kSlice;
    Adopt(result, Sees({":", "]"}) ? Expression() : Parse());
    Adopt(result, Accept(":") && !Sees({"]"}) ? Parse() : Expression());
  }
  Expect("]");
  return result;
}

Expression ExpressionParser::ParsePrimary() {
  if (Peek().kind == Token::kNumber) return ParseNumber();
  if (Peek().kind == Token::kString) {
    Expression string = {Expression::kString};
    while (Peek().kind == Token::kString) string.text += tokens_[next_++].text;
    return string;
  }
  if (Accept("[")) return ParseItems(Expression::kList, "]");
  if (Accept("{")) return ParseItems(Expression::kDict, "}");
  if (Accept("(")) {
    Expression inner = Sees({")"}) ? Expression{Expression::kTuple} : ParseTuple();
    Expect(")");
    return inner;
  }
  if (Accept("none") || Accept("None")) return {Expression::kNone};
  if (Accept("true") || Accept("True")) return {.kind = Expression::kBoolean, .integer = 1};
  if (Accept("false") || Accept("False")) return {Expression::kBoolean};
  return {Expression::kName, Take(Token::kName, "an expression").text};
}

Expression ExpressionParser::ParseNumber() {
  const std::string_view text = Take(Token::kNumber, "a number").text;
  const bool whole = text.find_first_of(".eE") == std::string_view::npos;
  Expression number = {whole ? Expression::kInteger : Expression::kFloat};
  const auto result = whole ? std::from_chars(text.begin(), text.end(), number.integer)
                            : std::from_chars(text.begin(), text.end(), number.number);
  if (result.ec != std::errc()) Fail("a number is out of range");
  return number;
}

Expression ExpressionParser::ParseItems(Expression::Kind kind, std::string_view close) {
  Expression items = {kind};
  while (!Accept(close)) {
    Adopt(items, Parse());
    if (kind == Expression::kDict) {
      Expect(":");
      Adopt(items, Parse());
    }
    if (!Sees({close})) Expect(",");
  }
  return items;
}

void ExpressionParser::ParseArguments(Expression& call) {
  while (!Accept(")")) {
    if (Sees({"="}, 1)) {
      std::string name = ParseName().text;
      Expect("=");
      Adopt(call, Node(Expression::kKeyword, std::move(name), Parse()));
    } else if (Accept("**")) {
      Adopt(call, Node(Expression::kKeyword, "", Parse()));
    } else {
      Adopt(call, Parse());
    }
    if (!Sees({")"})) Expect(",");
  }
}

}  // namespace cohort::jinja
