#include "rollout/rewards/math_answer.h"

#include <algorithm>
#include <initializer_list>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace cohort {
namespace {

constexpr size_t kNowhere = absl::string_view::npos;

using Tokens = std::vector<absl::string_view>;

bool IsOneOf(absl::string_view token, std::initializer_list<absl::string_view> options) {
  return std::ranges::find(options, token) != options.end();
}

bool IsTextCommand(absl::string_view token) {
  return IsOneOf(token, {"\\text", "\\textbf", "\\textrm", "\\mbox", "\\mathrm", "\\mathbf"});
}

// A command with its backslash, or one character.
absl::string_view ConsumeToken(absl::string_view& text) {
  size_t size = 1;
  if (text[0] == '\\') {
    while (size < text.size() && absl::ascii_isalpha(text[size])) ++size;
    size = std::min(std::max<size_t>(size, 2), text.size());
  }
  const absl::string_view token = text.substr(0, size);
  text.remove_prefix(size);
  return token;
}

// A command's argument: what a pair of braces holds, or else one token.
std::optional<absl::string_view> ConsumeArgument(absl::string_view& text) {
  text = absl::StripLeadingAsciiWhitespace(text);
  if (text.empty()) return std::nullopt;
  if (!absl::ConsumePrefix(&text, "{")) return ConsumeToken(text);
  const absl::string_view inside = text;
  for (int depth = 1; !text.empty();) {
    const absl::string_view token = ConsumeToken(text);
    depth += (token == "{") - (token == "}");
    if (depth == 0) return inside.substr(0, inside.size() - text.size() - 1);
  }
  return std::nullopt;
}

// The tokens that bear on the meaning. Braces around a single token are dropped, so that \frac12
// and \frac{1}{2} come out alike.
Tokens Tokenize(absl::string_view text) {
  Tokens tokens;
  while (!text.empty()) {
    absl::string_view token = ConsumeToken(text);
    if (absl::ascii_isspace(token[0]) ||
        IsOneOf(token, {"\\left", "\\right", "\\displaystyle", "\\!", "\\,", "\\;", "\\:", "\\ ",
                        "\\quad", "~", "$", "\\$", "%", "\\%"})) {
      continue;
    }
    if (token == "\\dfrac" || token == "\\tfrac") token = "\\frac";
    const size_t n = tokens.size();
    if (token == "}" && n >= 2 && tokens[n - 2] == "{" &&
        (n == 2 || !IsTextCommand(tokens[n - 3]))) {
      token = tokens.back();
      tokens.resize(n - 2);
    }
    if (token == "\\circ" && !tokens.empty() && tokens.back() == "^") {
      tokens.pop_back();
    } else {
      tokens.push_back(token);
    }
  }
  if (!tokens.empty() && tokens.back() == ".") tokens.pop_back();
  return tokens;
}

// Drops the unit of "15\text{ cm}^2".
void DropUnit(Tokens& tokens) {
  size_t end = tokens.size();
  if (end >= 2 && tokens[end - 2] == "^") end -= 2;
  if (end == 0 || tokens[--end] != "}") return;
  while (end > 0 && absl::ascii_isalpha(tokens[end - 1][0])) --end;
  if (end < 3 || tokens[end - 1] != "{" || !IsTextCommand(tokens[end - 2])) return;
  const absl::string_view last = tokens[end - 3];
  const bool follows_quantity = absl::ascii_isdigit(last[0]) || last == "}" || last == "\\pi";
  if (follows_quantity && std::none_of(&tokens[0], &tokens[end - 2], IsTextCommand)) {
    tokens.resize(end - 2);
  }
}

std::string Normalize(absl::string_view latex) {
  Tokens tokens = Tokenize(latex);
  DropUnit(tokens);
  std::string text;
  std::vector<bool> shown;  // For each open brace, false if it belongs to a text command.
  for (size_t i = 0; i < tokens.size(); ++i) {
    bool show = !IsTextCommand(tokens[i]);
    if (tokens[i] == "{") {
      show = i == 0 || !IsTextCommand(tokens[i - 1]);
      shown.push_back(show);
    } else if (tokens[i] == "}" && !shown.empty()) {
      show = shown.back();
      shown.pop_back();
    }
    const bool is_word = tokens[i].size() > 1 && absl::ascii_isalpha(tokens[i][1]);
    if (show) absl::StrAppend(&text, tokens[i], is_word ? " " : "");
  }
  return text;
}

std::optional<Number> ParsePlain(std::optional<absl::string_view> text) {
  if (!text) return std::nullopt;
  const bool negative = absl::ConsumePrefix(&*text, "-");
  const std::optional<Number> number = Number::Consume(*text);
  if (!number || !text->empty()) return std::nullopt;
  return negative ? -*number : *number;
}

// All of a normalised text as a decimal, a fraction or a mixed number.
std::optional<Number> ParseNumber(absl::string_view text) {
  const bool negative = absl::ConsumePrefix(&text, "-");
  std::optional<Number> value = Number::Consume(text);
  if (absl::ConsumePrefix(&text, "\\frac ")) {
    const std::optional<Number> top = ParsePlain(ConsumeArgument(text));
    const std::optional<Number> bottom = ParsePlain(ConsumeArgument(text));
    const std::optional<Number> fraction = top && bottom ? top->Over(*bottom) : std::nullopt;
    value = value && fraction ? value->Plus(*fraction) : fraction;
  }
  if (!value || !text.empty()) return std::nullopt;
  return negative ? -*value : *value;
}

bool SameItem(absl::string_view a, absl::string_view b) {
  if (a == b) return true;
  const std::optional<Number> number = ParseNumber(a);
  return number && number == ParseNumber(b);
}

// "x=5" answers as "5" does, but not as "y=5".
void DropVariable(absl::string_view& text, absl::string_view other) {
  if (text.size() > 2 && absl::ascii_isalpha(text[0]) && text[1] == '=' &&
      !absl::StrContains(other, '=')) {
    text.remove_prefix(2);
  }
}

}  // namespace

std::optional<absl::string_view> LastBox(absl::string_view text) {
  size_t end = 0;
  for (const absl::string_view command : {"\\boxed", "\\fbox"}) {
    const size_t start = text.rfind(command);
    if (start != kNowhere) end = std::max(end, start + command.size());
  }
  if (end == 0) return std::nullopt;
  text.remove_prefix(end);
  return ConsumeArgument(text);
}

std::optional<Number> FinalNumber(absl::string_view text) {
  if (const size_t mark = text.rfind("####"); mark != kNowhere) {
    // Markdown headings, as in "#### Step 2", use the same mark.
    const absl::string_view line = absl::StripAsciiWhitespace(text.substr(mark + 4));
    if (!absl::StrContains(line, '\n') || !absl::ascii_isalpha(line[0])) {
      if (std::optional<Number> number = FirstNumber(line)) return number;
    }
  }
  if (const std::optional<absl::string_view> box = LastBox(text)) {
    text = *box;
  } else if (const size_t tag = text.rfind("<answer>"); tag != kNowhere) {
    text = text.substr(tag + 8);
    text = text.substr(0, text.find("</answer>"));
  }
  // Without LaTeX, spaces part numbers: "1 2" is not 12.
  if (absl::StrContains(text, '\\') || absl::StrContains(text, "{,}")) {
    if (std::optional<Number> number = ParseNumber(Normalize(text))) return number;
  }
  return LastNumber(text);
}

bool SameLatex(absl::string_view a, absl::string_view b) {
  const std::string normal_a = Normalize(a);
  const std::string normal_b = Normalize(b);
  a = normal_a;
  b = normal_b;
  DropVariable(a, normal_b);
  DropVariable(b, normal_a);
  if (SameItem(a, b)) return true;
  // Tuples and intervals match item by item.
  for (;;) {
    const size_t end_a = a.find_first_of(",()[]");
    const size_t end_b = b.find_first_of(",()[]");
    if (!SameItem(a.substr(0, end_a), b.substr(0, end_b))) return false;
    if (end_a == kNowhere || end_b == kNowhere) return end_a == end_b;
    if (a[end_a] != b[end_b]) return false;
    a.remove_prefix(end_a + 1);
    b.remove_prefix(end_b + 1);
  }
}

}  // namespace cohort
