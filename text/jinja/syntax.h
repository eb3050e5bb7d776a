#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace cohort::jinja {

struct Token {
  enum Kind {
    kText,
    kOpenOutput,
    kOpenBlock,
    kClose,
    kName,
    kString,  // With its escapes resolved.
    kNumber,
    kSymbol,
    kEnd,
  };

  Kind kind;
  std::string text;
  int line;
};

struct Expression {
  enum Kind {
    kAbsent,  // An optional part that was left out. It is undefined.
    kNone,
    kBoolean,
    kInteger,
    kFloat,
    kString,
    kName,
    kList,
    kTuple,
    kDict,       // Keys and values in turn.
    kAttribute,  // object.text
    kItem,       // object, key
    kSlice,      // object, start, stop, step
    kCall,       // function, arguments
    kFilter,     // subject | text(arguments)
    kTest,       // subject is text(arguments)
    kKeyword,    // The argument text=value, or without a text **value.
    kNot,
    kAnd,
    kOr,
    kSign,         // text operand
    kBinary,       // left text right
    kComparison,   // The first operand, then a kBinary with only its right side for each link.
    kConditional,  // then, condition, otherwise
  };

  Kind kind = kAbsent;
  std::string text;
  std::vector<Expression> operands;
  int64_t integer = 0;
  double number = 0;
  int height = 0;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  enum Kind {
    kOutput,    // value
    kIf,        // A condition for each block. The else block has none.
    kFor,       // target, items, filter; body, else block
    kSet,       // target, value
    kSetBlock,  // target; body
    kMacro,     // Its name, then a kKeyword for each parameter; body
    kScope,     // body
    kBreak,
    kContinue,
  };

  Kind kind;
  int line;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

// Applies the white-space rules that transformers sets: trim_blocks and lstrip_blocks. The last
// token is kEnd. Both throw Error.
std::vector<Token> Lex(std::string_view source);
Block Parse(std::vector<Token> tokens);

}  // namespace cohort::jinja
