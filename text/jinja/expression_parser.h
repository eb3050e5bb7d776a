#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/string_view.h"
#include "text/jinja/syntax.h"

namespace cohort::jinja {

// Walks a template's tokens and parses the expressions among them. Throws Error.
class ExpressionParser {
 public:
  // Counts one level of the parser's recursion for as long as it lives.
  class Level {
   public:
    explicit Level(ExpressionParser& parser);
    Level(const Level&) = delete;
    ~Level() { --parser_.depth_; }

   private:
    ExpressionParser& parser_;
  };

  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& Peek(size_t ahead = 0) const;
  const Token& Take(Token::Kind kind, absl::string_view description);
  // These look for a symbol or a keyword.
  bool Sees(std::initializer_list<std::string_view> words, size_t ahead = 0) const;
  bool Accept(std::string_view word);
  void Expect(std::string_view word);
  [[noreturn]] void Fail(absl::string_view reason) const;

  Expression Parse();
  // A loop's items cannot have an `if`, which would be the loop's filter.
  Expression ParseWithoutIf() { return ParseBinary(0); }
  // Also takes a tuple without parentheses.
  Expression ParseTuple();
  Expression ParseName();

  Expression Node(Expression::Kind kind, std::string text, Expression first) const;
  void Adopt(Expression& parent, Expression child) const;

 private:
  Expression ParseBinary(int level);
  Expression ParseComparison();
  Expression ParseSigned();
  Expression ParseFilters(Expression subject);
  Expression ParseTest(Expression subject);
  Expression ParsePostfix(Expression object);
  Expression ParseSubscript(Expression object);
  Expression ParsePrimary();
  Expression ParseNumber();
  Expression ParseItems(Expression::Kind kind, std::string_view close);
  void ParseArguments(Expression& call);

  std::vector<Token> tokens_;
  size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace cohort::jinja
