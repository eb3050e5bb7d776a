#include "absl/strings/str_cat.h"
#include "runtime/base/strings.h"
#include "text/jinja/expression_parser.h"
#include "text/jinja/syntax.h"

namespace cohort::jinja {
namespace {

class Parser {
 public:
  explicit Parser(std::vector<Token> tokens) : in_(std::move(tokens)) {}

  Block Run() { return ParseBlock({}, {.top_level = true}); }

 private:
  struct Place {
    bool top_level = false;  // Names set here are the whole template's.
    bool in_loop = false;
  };

  // Stops before the keyword of the first tag that is one of `ends`.
  Block ParseBlock(std::initializer_list<std::string_view> ends, Place place) {
    const ExpressionParser::Level level(in_);
    Block block;
    while (in_.Peek().kind != Token::kEnd) {
      const Token& token = in_.Take(in_.Peek().kind, "");
      Statement statement = {Statement::kOutput, token.line};
      if (token.kind == Token::kText) {
        statement.expressions.push_back({Expression::kString, token.text});
      } else if (token.kind == Token::kOpenOutput) {
        statement.expressions.push_back(in_.ParseTuple());
        CloseTag();
      } else if (in_.Sees(ends)) {
        return block;
      } else {
        ParseTag(statement, place);
        CloseTag();
      }
      block.push_back(std::move(statement));
    }
    if (ends.size() > 0) in_.Fail(absl::StrCat("'", AbslView(*ends.begin()), "' is missing"));
    return block;
  }

  void CloseTag() { in_.Take(Token::kClose, "the end of the tag"); }

  void ParseBody(Statement& statement, std::initializer_list<std::string_view> ends, Place place) {
    CloseTag();
    statement.blocks.push_back(ParseBlock(ends, place));
  }

  void ParseLastBody(Statement& statement, std::string_view end, Place place) {
    ParseBody(statement, {end}, place);
    in_.Expect(end);
  }

  void ParseTag(Statement& statement, Place place) {
    const std::string tag = in_.ParseName().text;
    if (tag == "if") return ParseIf(statement, place);
    if (tag == "for") return ParseFor(statement, place);
    if (tag == "set") return ParseSet(statement);
    if (tag == "macro" && place.top_level) return ParseMacro(statement);
    if (tag == "generation") {
      statement.kind = Statement::kScope;
      return ParseLastBody(statement, "endgeneration", {});
    }
    if ((tag != "break" && tag != "continue") || !place.in_loop) {
      in_.Fail(absl::StrCat("the tag '", tag, "' is not supported here"));
    }
    statement.kind = tag == "break" ? Statement::kBreak : Statement::kContinue;
  }

  void ParseIf(Statement& statement, Place place) {
    statement.kind = Statement::kIf;
    do {
      statement.expressions.push_back(in_.ParseWithoutIf());
      ParseBody(statement, {"endif", "elif", "else"}, place);
    } while (in_.Accept("elif"));
    if (in_.Accept("else")) ParseBody(statement, {"endif"}, place);
    in_.Expect("endif");
  }

  void ParseFor(Statement& statement, Place place) {
    statement.kind = Statement::kFor;
    statement.expressions.push_back(ParseTarget());
    in_.Expect("in");
    statement.expressions.push_back(in_.ParseWithoutIf());
    statement.expressions.push_back(in_.Accept("if") ? in_.Parse() : Expression());
    ParseBody(statement, {"endfor", "else"}, {.in_loop = true});
    if (in_.Accept("else")) ParseBody(statement, {"endfor"}, {.in_loop = place.in_loop});
    in_.Expect("endfor");
  }

  void ParseSet(Statement& statement) {
    Expression target = ParseTarget();
    if (target.kind == Expression::kName && in_.Accept(".")) {
      target = in_.Node(Expression::kAttribute, in_.ParseName().text, std::move(target));
    }
    statement.expressions.push_back(std::move(target));
    if (in_.Accept("=")) {
      statement.kind = Statement::kSet;
      statement.expressions.push_back(in_.ParseTuple());
    } else {
      statement.kind = Statement::kSetBlock;
      ParseLastBody(statement, "endset", {});
    }
  }

  void ParseMacro(Statement& statement) {
    statement.kind = Statement::kMacro;
    statement.expressions.push_back(in_.ParseName());
    in_.Expect("(");
    while (!in_.Accept(")")) {
      std::string name = in_.ParseName().text;
      statement.expressions.push_back(in_.Node(Expression::kKeyword, std::move(name),
                                               in_.Accept("=") ? in_.Parse() : Expression()));
      if (!in_.Sees({")"})) in_.Expect(",");
    }
    ParseLastBody(statement, "endmacro", {});
  }

  // A name, or several to unpack into.
  Expression ParseTarget() {
    const bool parenthesised = in_.Accept("(");
    Expression target = in_.ParseName();
    if (in_.Sees({","})) target = in_.Node(Expression::kTuple, "", std::move(target));
    while (in_.Accept(",")) in_.Adopt(target, in_.ParseName());
    if (parenthesised) in_.Expect(")");
    return target;
  }

  ExpressionParser in_;
};

}  // namespace

Block Parse(std::vector<Token> tokens) { return Parser(std::move(tokens)).Run(); }

}  // namespace cohort::jinja
