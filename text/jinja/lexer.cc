#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "runtime/base/strings.h"
#include "text/jinja/builtins.h"
#include "text/jinja/syntax.h"
#include "text/unicode/unicode.h"

namespace cohort::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

bool IsNamePart(char c) { return absl::ascii_isalnum(c) || c == '_'; }

class Lexer {
 public:
  explicit Lexer(std::string_view source)
      : source_(absl::StrReplaceAll(AbslView(source), {{"\r\n", "\n"}, {"\r", "\n"}})) {
    if (source_.ends_with('\n')) source_.pop_back();
    rest_ = source_;
  }

  std::vector<Token> Run() && {
    while (!rest_.empty()) {
      ReadText(FindTag());
      if (rest_.empty()) break;
      const char type = Take(2).back();
      if (!Accept("-")) Accept("+");
      if (type == '#') {
        SkipComment();
      } else {
        ReadTag(/*block=*/type == '%');
      }
    }
    Emit(Token::kEnd, "the end of the template");
    return std::move(tokens_);
  }

 private:
  [[noreturn]] void Fail(absl::string_view reason) const {
    throw Error("line ", line_, ": ", reason);
  }

  void Emit(Token::Kind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }

  char Peek(size_t ahead) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }

  std::string_view Take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool Accept(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    Take(text.size());
    return true;
  }

  void SkipSpace() { Take(rest_.size() - unicode::StripStart(rest_, IsPythonSpace).size()); }

  size_t FindTag() const {
    for (size_t at = rest_.find('{'); at != kNotFound; at = rest_.find('{', at + 1)) {
      if (Peek(at + 1) == '{' || Peek(at + 1) == '%' || Peek(at + 1) == '#') return at;
    }
    return rest_.size();
  }

  void ReadText(size_t length) {
    const bool at_line_start = rest_.data() == source_.data() || rest_.data()[-1] == '\n';
    std::string_view text = Take(length);
    if (Peek(2) == '-') {
      text = unicode::StripEnd(text, IsPythonSpace);
    } else if (!rest_.empty() && Peek(1) != '{' && Peek(2) != '+') {
      const size_t line = text.rfind('\n') + 1;
      const bool only_indent = unicode::StripStart(text.substr(line), IsPythonSpace).empty();
      if (only_indent && (line > 0 || at_line_start)) text = text.substr(0, line);
    }
    if (!text.empty()) Emit(Token::kText, text);
  }

  bool AcceptClose(std::string_view close) {
    const bool block = close != "}}";
    const bool signed_close = Peek(0) == '-' || (block && Peek(0) == '+');
    if (!rest_.substr(signed_close ? 1 : 0).starts_with(close)) return false;
    const char first = Take(signed_close ? 3 : 2).front();
    if (first == '-') SkipSpace();
    if (block && !signed_close) Accept("\n");
    return true;
  }

  void SkipComment() {
    const size_t end = rest_.find("#}");
    if (end == kNotFound) Fail("a comment is not closed");
    Take(end > 0 ? end - 1 : 0);
    while (!AcceptClose("#}")) Take(1);
  }

  void ReadTag(bool block) {
    Emit(block ? Token::kOpenBlock : Token::kOpenOutput, block ? "{%" : "{{");
    const std::string_view close = block ? "%}" : "}}";
    int braces = 0;
    for (SkipSpace(); braces > 0 || !AcceptClose(close); SkipSpace()) {
      if (rest_.empty()) Fail("a tag is not closed");
      const char first = rest_.front();
      braces += first == '{' ? 1 : first == '}' ? -1 : 0;
      if (first == '"' || first == '\'') {
        ReadString();
      } else if (absl::ascii_isdigit(first)) {
        ReadNumber();
      } else if (IsNamePart(first)) {
        Emit(Token::kName, Take(std::ranges::find_if_not(rest_, IsNamePart) - rest_.begin()));
      } else {
        ReadSymbol();
      }
    }
    Emit(Token::kClose, close);
  }

  void ReadSymbol() {
    for (const std::string_view symbol : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (Accept(symbol)) return Emit(Token::kSymbol, symbol);
    }
    if (std::string_view("+-*/%~<>=()[]{},.:|").find(rest_.front()) == kNotFound) {
      Fail("unexpected character in a tag");
    }
    Emit(Token::kSymbol, Take(1));
  }

  void ReadNumber() {
    const auto skip_digits = [&](size_t at) {
      while (absl::ascii_isdigit(Peek(at))) ++at;
      return at;
    };
    size_t end = skip_digits(0);
    // In `rows.0.1` the dots index, and begin no fraction.
    if (rest_.data()[-1] != '.') {
      if (Peek(end) == '.' && absl::ascii_isdigit(Peek(end + 1))) end = skip_digits(end + 1);
      const size_t exponent = end + (Peek(end + 1) == '-' || Peek(end + 1) == '+' ? 2 : 1);
      if (absl::ascii_tolower(Peek(end)) == 'e' && absl::ascii_isdigit(Peek(exponent))) {
        end = skip_digits(exponent);
      }
    }
    Emit(Token::kNumber, Take(end));
  }

  void ReadString() {
    const std::string_view quote = Take(1);
    std::string text;
    while (!Accept(quote)) {
      if (rest_.empty()) Fail("a string is not closed");
      if (Accept("\\")) {
        ReadEscape(text);
      } else {
        text += Take(1);
      }
    }
    Emit(Token::kString, text);
  }

  void ReadEscape(std::string& text) {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char letter = Peek(0);
    const size_t hex_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    uint32_t character = 0;
    if (kLetters.find(letter) != kNotFound) {
      text += kMeanings[kLetters.find(Take(1))];
    } else if (hex_digits > 0) {
      const std::string_view digits = Take(1 + hex_digits).substr(1);
      const size_t read =
          std::from_chars(digits.begin(), digits.end(), character, 16).ptr - digits.data();
      if (read != hex_digits || character > 0x10FFFF || character >> 11 == 0xD800 >> 11) {
        Fail("a string has an escape that is no character");
      }
      unicode::Append(character, text);
    } else if (letter >= '0' && letter <= '7') {
      const std::string_view digits = rest_.substr(0, 3);
      Take(std::from_chars(digits.begin(), digits.end(), character, 8).ptr - digits.data());
      unicode::Append(character, text);
    } else if (!Accept("\n")) {
      text += '\\';
    }
  }

  std::string source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> Lex(std::string_view source) { return Lexer(source).Run(); }

}  // namespace cohort::jinja
