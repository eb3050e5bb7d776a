#include "rewards/builtins/latex.h"

#include <algorithm>
#include <initializer_list>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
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

bool IsDigit(absl::string_view token) { return !token.empty() && absl::ascii_isdigit(token[0]); }

// Whether leaving out the space between `tokens` and `rest` would join two numbers into one. It
// does not in "10 000", nor between the arguments of a command.
bool PartsNumbers(const Tokens& tokens, absl::string_view rest) {
  const size_t n = tokens.size();
  if (n == 0 || !IsDigit(rest)) return false;
  const bool thousands = std::min(rest.find_first_not_of("0123456789/"), rest.size()) == 3 &&
                         IsDigit(rest.substr(1)) && IsDigit(rest.substr(2));
  if (tokens.back() == ",") return thousands && n >= 2 && IsDigit(tokens[n - 2]);
  if (n >= 2 && IsOneOf(tokens[n - 2], {"\\frac", "\\sqrt", "^", "_"})) return false;
  if (tokens.back() == ".") return true;
  // Of digits that stand together in the text, and not only among the tokens.
  const bool long_run = n > 3 && std::all_of(tokens.end() - 4, tokens.end(), IsDigit) &&
                        tokens[n - 4].data() + 3 == tokens.back().data();
  return IsDigit(tokens.back()) && (!thousands || long_run);
}

// The tokens that bear on the meaning. Braces around a single token are dropped, so that \frac12
// and \frac{1}{2} come out alike.
Tokens Tokenize(absl::string_view text) {
  Tokens tokens;
  while (!text.empty()) {
    absl::string_view token = ConsumeToken(text);
    if (IsOneOf(token, {"\\left", "\\right", "\\displaystyle", "\\!"})) continue;
    if (absl::ascii_isspace(token[0]) || IsOneOf(token, {"\\,", "\\;", "\\:", "\\ ", "\\quad",
                                                         "\\qquad", "~", "$", "\\$", "%", "\\%"})) {
      const bool thousands_mark = token == "\\," && !tokens.empty() && tokens.back() == ",";
      if (!thousands_mark && PartsNumbers(tokens, text)) tokens.emplace_back(" ");
      continue;
    }
    if (token == "\\dfrac" || token == "\\tfrac") token = "\\frac";
    if (IsOneOf(token, {"\\leq", "\\geq", "\\neq"})) token.remove_suffix(1);
    const size_t n = tokens.size();
    if (token == "}" && n >= 2 && tokens[n - 2] == "{" &&
        (n == 2 || !IsTextCommand(tokens[n - 3]))) {
      token = tokens.back();
      tokens.resize(n - 2);
    }
    if (token == "\\infty" && n > 0 && tokens[n - 1] == "+" &&
        (n == 1 || IsOneOf(tokens[n - 2], {",", "(", "[", "="}))) {
      tokens.pop_back();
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

constexpr std::pair<absl::string_view, absl::string_view> kShortUnits[] = {
    {"mm", "millimeter"},     {"cm", "centimeter"}, {"m", "meter"},
    {"km", "kilometer"},      {"mg", "milligram"},  {"g", "gram"},
    {"kg", "kilogram"},       {"ml", "milliliter"}, {"mL", "milliliter"},
    {"L", "liter"},           {"s", "second"},      {"h", "hour"},
    {"hr", "hour"},           {"hrs", "hour"},      {"in", "inch"},
    {"ft", "foot"},           {"yd", "yard"},       {"mi", "mile"},
    {"oz", "ounce"},          {"lb", "pound"},      {"lbs", "pound"},
    {"mph", "mile per hour"}, {"sq", "square"}};

// Empty for a word that is no short unit.
absl::string_view LongUnit(absl::string_view word) {
  const auto* const found =
      std::ranges::find_if(kShortUnits, [&](auto unit) { return unit.first == word; });
  return found == std::end(kShortUnits) ? "" : found->second;
}

bool IsShortUnit(absl::string_view word) { return !LongUnit(word).empty(); }

// One spelling for those of a unit. Its power has been taken off, so "square" and "cubic" go too.
std::string SpellUnit(absl::string_view unit) {
  const std::string spaced = absl::StrReplaceAll(unit, {{"/", " per "}});
  std::string words;
  for (const absl::string_view word : absl::StrSplit(spaced, ' ', absl::SkipEmpty())) {
    const std::string lower = absl::AsciiStrToLower(IsShortUnit(word) ? LongUnit(word) : word);
    if (!IsOneOf(lower, {"square", "cubic"}))
      absl::StrAppend(&words, " ", absl::StripSuffix(lower, "s"));
  }
  return absl::StrReplaceAll(words, {{"metre", "meter"},
                                     {"litre", "liter"},
                                     {"inche", "inch"},
                                     {"feet", "foot"},
                                     {"second", "sec"},
                                     {"minute", "min"}});
}

// Outside a text command, letters may as well be variables.
bool IsBareUnit(absl::string_view words) {
  const std::vector<absl::string_view> parts =
      absl::StrSplit(words, absl::ByAnyChar(" /"), absl::SkipEmpty());
  if (parts.empty() || words[0] == '/') return false;
  if (words[0] != ' ' && (parts[0].size() == 1 || !IsShortUnit(parts[0]))) return false;
  return std::ranges::all_of(parts, [](absl::string_view part) {
    return IsShortUnit(part) ||
           (part.size() > 2 && part.find_first_of("aeiouEU") != kNowhere && !ChangesNumber(part));
  });
}

// Removes and returns the unit of "15\text{ cm}^2" or "35 cm".
absl::string_view ConsumeUnit(absl::string_view& latex) {
  absl::string_view text = latex.substr(0, latex.find_last_not_of(" .$") + 1);
  for (const absl::string_view power : {"^2", "^3", "^{2}", "^{3}"}) {
    if (absl::ConsumeSuffix(&text, power)) break;
  }
  const bool braced = absl::ConsumeSuffix(&text, "}");
  for (const absl::string_view power : {"^2", "^3"}) {
    if (braced) absl::ConsumeSuffix(&text, power);
  }
  size_t start = text.size();
  const auto is_of_unit = [&](char c) {
    return absl::ascii_isalpha(c) || c == ' ' || c == '/' || (braced && !absl::ascii_isascii(c));
  };
  while (start > 0 && is_of_unit(text[start - 1])) --start;
  if (start > 0 && absl::StartsWith(text.substr(start - 1), "\\circ ")) start += 4;
  const absl::string_view unit = text.substr(start);
  text = text.substr(0, start);
  const bool temperature = IsOneOf(absl::StripAsciiWhitespace(unit), {"C", "F"}) &&
                           absl::EndsWith(absl::StripSuffix(text, "}"), "\\circ");
  if (braced) {
    if (absl::ConsumeSuffix(&text, "^\\circ")) text = absl::StripTrailingAsciiWhitespace(text);
    const size_t command = text.rfind('\\');
    if (!absl::ConsumeSuffix(&text, "{") || command == kNowhere ||
        !IsTextCommand(text.substr(command)) ||
        (text.substr(command) == "\\mathbf" && !IsBareUnit(unit)) ||  // A vector.
        std::ranges::any_of(Tokens(absl::StrSplit(unit, ' ')), ChangesNumber) ||
        IsOneOf(absl::StripAsciiWhitespace(unit), {"e", "i", "x"})) {
      return {};
    }
    text = text.substr(0, command);
  } else if (!temperature && !IsBareUnit(unit)) {
    return {};
  }
  if (!braced && absl::StartsWith(unit, " ")) absl::ConsumeSuffix(&text, "\\");
  const Tokens quantity = Tokenize(text);
  if (quantity.empty() || std::ranges::any_of(quantity, IsTextCommand) ||
      !(IsDigit(quantity.back()) || IsOneOf(quantity.back(), {"}", "\\pi"}))) {
    return {};
  }
  latex = absl::EndsWith(text, "\\ ") ? text : absl::StripTrailingAsciiWhitespace(text);
  return absl::StripAsciiWhitespace(unit);
}

std::string InAscii(absl::string_view text) {
  const std::string joined = JoinThousands(absl::StripAsciiWhitespace(text));
  return absl::StrReplaceAll(joined, {{"\u2212", "-"},
                                      {"\u2013", "-"},
                                      {"\u00D7", "\\times "},
                                      {"\u00B7", "\\cdot "},
                                      {"\u03C0", "\\pi "},
                                      {"\u221A", "\\sqrt "},
                                      {"\u221E", "\\infty "},
                                      {"\u00B2", "^2"},
                                      {"\u00B3", "^3"},
                                      {"\u00B0", "^\\circ "},
                                      {"\u20AC", "$"},
                                      {"\u00A3", "$"},
                                      {"\u00A5", "$"},
                                      {"\u20B9", "$"},
                                      {"\u00A0", " "},
                                      {"\u202F", " "},
                                      {"\u2009", " "}});
}

std::string Normalize(absl::string_view latex) {
  const Tokens tokens = Tokenize(latex);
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

// All of a normalised text as a decimal, a fraction, a mixed number or a multiple of a power of
// ten.
std::optional<Number> ParseNumber(absl::string_view text) {
  const bool negative = absl::ConsumePrefix(&text, "-");
  if (!negative) absl::ConsumePrefix(&text, "+");
  const size_t size = text.size();
  const size_t digits = text.find_first_not_of("0123456789");
  std::optional<Number> value = Number::Consume(text);
  const bool whole = size - text.size() == digits;  // Also where nothing was read.
  std::optional<Number> fraction;
  if (whole && absl::ConsumePrefix(&text, "\\frac ")) {
    const std::optional<Number> top = ParsePlain(ConsumeArgument(text));
    const std::optional<Number> bottom = ParsePlain(ConsumeArgument(text));
    if (top && bottom) fraction = top->Over(*bottom);
    value = value && fraction ? value->Plus(*fraction) : fraction;
  } else if (whole && value && absl::StrContains(text, '/') && absl::ConsumePrefix(&text, " ")) {
    fraction = Number::Consume(text);
    value = fraction ? value->Plus(*fraction) : fraction;
  } else if (value && (absl::ConsumePrefix(&text, "\\times 10^") ||
                       absl::ConsumePrefix(&text, "\\cdot 10^"))) {
    absl::string_view exponent = ConsumeArgument(text).value_or("");
    const bool small = absl::ConsumePrefix(&exponent, "-");
    const std::optional<Number> divisor = ParsePlain(absl::StrCat(small ? "1e" : "1e-", exponent));
    value = divisor ? value->Over(*divisor) : divisor;
  }
  if (!value || !text.empty()) return std::nullopt;
  return negative ? -*value : *value;
}

// A normalised text that is one \frac, as it is typed with a slash. Any other text stays as it is.
std::string WithSlash(absl::string_view text) {
  absl::string_view rest = text;
  const bool negative = absl::ConsumePrefix(&rest, "-");
  if (!absl::ConsumePrefix(&rest, "\\frac ")) return std::string(text);
  const std::optional<absl::string_view> top = ConsumeArgument(rest);
  const std::optional<absl::string_view> bottom = ConsumeArgument(rest);
  if (!top || !bottom || !absl::StripAsciiWhitespace(rest).empty()) return std::string(text);
  const auto spell = [](absl::string_view part, bool bracket) {
    return Normalize(bracket ? absl::StrCat("(", part, ")") : part);
  };
  const bool is_sum = top->find_first_of("+-/", negative ? 0 : 1) != kNowhere ||
                      absl::StrContains(*top, "\\pm ") || absl::StrContains(*top, "\\mp ");
  const bool is_single =
      Tokenize(*bottom).size() == 1 || std::ranges::all_of(*bottom, absl::ascii_isdigit);
  return absl::StrCat(negative ? "-" : "", spell(*top, is_sum), "/", spell(*bottom, !is_single));
}

// Beside a bracket that it multiplies, a slash could be read in two ways.
bool SameItem(absl::string_view a, absl::string_view b, bool stands_alone = true) {
  a = absl::StripLeadingAsciiWhitespace(a);
  b = absl::StripLeadingAsciiWhitespace(b);
  if (a == b) return true;
  if (const std::optional<Number> number = ParseNumber(a)) return number == ParseNumber(b);
  return stands_alone && WithSlash(a) == WithSlash(b);
}

// "x=5" answers as "5" does, but not as "y=5".
void DropVariable(absl::string_view& text, absl::string_view other) {
  if (text.size() > 2 && absl::ascii_isalpha(text[0]) && text[1] == '=' &&
      !absl::StrContains(other, '=')) {
    text.remove_prefix(2);
  }
}

// A choice is written B, (B) or B).
absl::string_view AsChoice(absl::string_view text) {
  absl::string_view letter = text;
  if (absl::ConsumeSuffix(&letter, ")")) absl::ConsumePrefix(&letter, "(");
  return letter.size() == 1 && absl::ascii_isalpha(letter[0]) ? letter : text;
}

bool SameQuantity(absl::string_view a, absl::string_view b) {
  const bool is_words = absl::StartsWith(a, "\\text") || absl::StartsWith(b, "\\text");
  const std::string normal_a = Normalize(a);
  const std::string normal_b = Normalize(b);
  a = AsChoice(normal_a);
  b = AsChoice(normal_b);
  DropVariable(a, normal_b);
  DropVariable(b, normal_a);
  if (SameItem(a, b)) return true;
  if (is_words && a.size() > 1 && std::ranges::all_of(a, absl::ascii_isalpha))
    return absl::EqualsIgnoreCase(a, b);
  if (ParseNumber(a) || ParseNumber(b)) return false;  // 1,200 is not the list 1, 200.
  // Tuples and intervals match item by item.
  for (char before = ',';;) {
    const size_t end_a = a.find_first_of(",()[]");
    const size_t end_b = b.find_first_of(",()[]");
    const char after = end_a == kNowhere ? ',' : a[end_a];
    const bool alone = absl::StrContains(",([", before) && absl::StrContains(",)]", after);
    if (!SameItem(a.substr(0, end_a), b.substr(0, end_b), alone)) return false;
    if (end_a == kNowhere || end_b == kNowhere) return end_a == end_b;
    if (a[end_a] != b[end_b]) return false;
    before = after;
    a.remove_prefix(end_a + 1);
    b.remove_prefix(end_b + 1);
  }
}

}  // namespace

std::string JoinThousands(absl::string_view text) {
  std::string joined;
  while (!text.empty()) {
    joined += text[0];
    text.remove_prefix(1);
    if (!absl::ascii_isdigit(joined.back())) continue;
    absl::string_view rest = text;
    const auto take = [&](absl::string_view mark) {
      if (!absl::ConsumePrefix(&rest, mark)) return false;
      rest = absl::StripLeadingAsciiWhitespace(rest);
      return true;
    };
    const bool is_braced = take("{,}");
    const bool is_tight = is_braced || (take(",") && take("\\!"));
    while (is_tight && take("\\!")) continue;
    if (!is_tight || std::min(rest.find_first_not_of("0123456789"), rest.size()) != 3) continue;
    joined += ',';
    text = rest;
  }
  return joined;
}

bool ChangesNumber(absl::string_view word) {
  // Chinese and Japanese join their powers of ten, "half" and "or" to the unit.
  for (const char* sign : {"十", "百", "千", "万", "萬", "亿", "億", "兆", "半", "或"}) {
    if (absl::StartsWith(word, sign)) return true;
  }
  const std::string lower = absl::AsciiStrToLower(word);
  return IsOneOf(
      lower == "cos" ? lower : absl::StripSuffix(lower, "s"),
      {"hundred", "thousand", "million", "billion", "trillion", "dozen", "half",      "halve",
       "third",   "fourth",   "fifth",   "tenth",   "squared",  "cubed", "factorial", "pi",
       "sqrt",    "root",     "sin",     "cos",     "tan",      "log",   "exp",       "or"});
}

std::optional<absl::string_view> LastBox(absl::string_view text) {
  for (size_t at = text.size(); at-- > 0;) {
    absl::string_view rest = text.substr(at);
    if (!absl::ConsumePrefix(&rest, "\\boxed") && !absl::ConsumePrefix(&rest, "\\fbox")) continue;
    rest = absl::StripLeadingAsciiWhitespace(rest);
    // Without braces, TeX would box the first digit alone.
    if (IsDigit(rest)) return rest.substr(0, rest.find_first_of(" \n$"));
    if (!absl::StartsWith(rest, "{")) continue;
    const std::optional<absl::string_view> inside = ConsumeArgument(rest);
    if (!inside || !absl::StripAsciiWhitespace(*inside).empty()) return inside.value_or("");
  }
  return std::nullopt;
}

std::optional<Number> WholeNumber(absl::string_view latex) {
  const std::string ascii = InAscii(latex);
  latex = absl::StripPrefix(ascii, "\\approx");
  ConsumeUnit(latex);
  return ParseNumber(Normalize(latex));
}

bool SameLatex(absl::string_view a, absl::string_view b) {
  const std::string ascii_a = InAscii(a);
  const std::string ascii_b = InAscii(b);
  if (SameQuantity(a = ascii_a, b = ascii_b)) return true;
  const absl::string_view unit_a = ConsumeUnit(a);
  const absl::string_view unit_b = ConsumeUnit(b);
  if (!unit_a.empty() && !unit_b.empty() && SpellUnit(unit_a) != SpellUnit(unit_b)) return false;
  return SameQuantity(a, b);
}

}  // namespace cohort
