#include "rewards/builtins/final_number.h"

#include <algorithm>
#include <initializer_list>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "rewards/builtins/latex.h"

namespace cohort {
namespace {

using Text = absl::string_view;

constexpr const char* kDigits = "0123456789";
constexpr const char* kSpaces = " \t\r\n";

Text AfterLast(Text text, const char* marks) { return text.substr(text.find_last_of(marks) + 1); }
Text BeforeFirst(Text text, const char* marks) { return text.substr(0, text.find_first_of(marks)); }

bool HasDigit(Text text) { return text.find_first_of(kDigits) != Text::npos; }

bool HasAny(Text text, std::initializer_list<Text> parts) {
  return std::ranges::any_of(parts, [&](Text part) { return absl::StrContains(text, part); });
}

// Takes off the punctuation, emphasis and maths delimiters of the sentence around it.
Text Unwrapped(Text word) {
  for (size_t size = 0; std::exchange(size, word.size()) != word.size();) {
    for (const Text mark : {"\\(", "\\[", "(", "[", "{\"", "*", "__", "`", "\"", "'", "~", " "})
      absl::ConsumePrefix(&word, mark);
    for (const Text mark : {"\\)", "\\]", ")", "]", "*", "__", "`", "\"", "'", ".", ",", ";", ":",
                            "!", "?", " ", "\r"}) {
      absl::ConsumeSuffix(&word, mark);
    }
  }
  return word;
}

bool IsOperator(Text word) {
  return word == "-" || word == "*" || word == "/" || word == "\u2212" ||
         HasAny(word, {"+", "^", "\\times", "\\cdot", "\\div", "\\pm", "\\sqrt", "\\pi", "\\frac",
                       "\\log", "\\ln", "\\sin", "\\cos", "\\tan", "\u00D7", "\u00F7", "\u00B1",
                       "\u221A", "\u03C0"});
}

bool EndsWithAny(Text text, std::initializer_list<Text> ends) {
  return std::ranges::any_of(ends, [&](Text end) { return absl::EndsWith(text, end); });
}

// Whether the text ends with a sign that compares, and not with an arrow, a tag or a quote's mark.
bool EndsWithInequality(Text text) {
  if (absl::ConsumeSuffix(&text, "!=")) return text.empty() || !absl::ascii_isdigit(text.back());
  if (absl::ConsumeSuffix(&text, ">")) {
    const size_t tag = text.rfind('<');
    const bool closes_tag = tag != Text::npos && !absl::StrContains(text.substr(tag), ' ');
    return !closes_tag && !text.empty() && !EndsWithAny(text, {"-", "=", ">", "\n"});
  }
  return EndsWithAny(text, {"<", "<=", ">=", "\u2264", "\u2265", "\u2260", "\u2A7D", "\u2A7E",
                            "\\le", "\\leq", "\\leqslant", "\\lt", "\\ge", "\\geq", "\\geqslant",
                            "\\gt", "\\ne", "\\neq", "\\not="});
}

// Whether the number that the last digit of `text` belongs to is a bound, as in y > 8 or [8, ∞).
bool IsBound(Text text) {
  const size_t digit = text.find_last_of(kDigits);
  if (digit == Text::npos) return false;
  Text before = text.substr(0, digit);
  for (size_t size = 0; std::exchange(size, before.size()) != before.size();) {
    before = before.substr(0, before.find_last_not_of("0123456789.,/-+ $*{}") + 1);
    for (const Text mark : {"\\frac", "\\dfrac", "\\(", "\\,", "\\;", "\\", "\u2212"})
      absl::ConsumeSuffix(&before, mark);
  }
  const Text between = text.substr(before.size(), digit - before.size());
  const Text rest = BeforeFirst(text.substr(digit + 1), "\n");
  const Text after = absl::ClippedSubstr(rest, rest.find_first_not_of(" }$"));
  if (EndsWithAny(before, {"\\infty", "\u221E"})) return absl::StartsWith(between, ",");
  if (absl::StartsWith(after, ",")) return HasAny(after.substr(0, 12), {"\\infty", "\u221E"});
  // The sign may belong to an earlier number, as in "as 9 > 3, 9".
  if (EndsWithInequality(before) && !HasAny(between, {", ", ". "})) return true;
  const Text next = BeforeFirst(after, " ");
  return next == ">" ||
         (next.size() < 12 && !absl::EndsWith(next, ">") && EndsWithInequality(next));
}

// A number with a label or an ending stuck to it, as in "answer:5", "5th" or "$5/day".
std::optional<Number> NumberInWord(Text word) {
  size_t start = word.find_first_of(kDigits);
  Text before = word.substr(0, start);
  if (absl::EndsWith(before, ".") && (start == 1 || !absl::ascii_isalnum(word[start - 2])) &&
      !absl::EndsWith(before, "..")) {
    before = word.substr(0, --start);
  }
  Text after = word.substr(start);
  const std::optional<Number> number = Number::Consume(after);
  if (!number || HasDigit(after) || IsOperator(word) ||
      HasAny(word, {"\\", "_", "{", "\u00B2", "\u00B3"})) {
    return std::nullopt;
  }
  absl::ConsumeSuffix(&before, "$");
  const bool negative = absl::ConsumeSuffix(&before, "-") || absl::ConsumeSuffix(&before, "\u2212");
  absl::ConsumeSuffix(&before, "**");
  if (!before.empty() &&
      (absl::ascii_isalnum(before.back()) || absl::StrContains("*/()", before.back()))) {
    return std::nullopt;
  }
  if (!absl::ConsumePrefix(&after, "/") && !absl::ConsumePrefix(&after, "-"))
    absl::ConsumePrefix(&after, "*");
  const Text letters =
      after.substr(0, std::ranges::find_if_not(after, absl::ascii_isalpha) - after.begin());
  if (ChangesNumber(letters) || (letters.size() == 1 && !absl::StrContains("mghsL", letters)))
    return std::nullopt;
  return negative ? -*number : *number;
}

struct Found {
  std::optional<Number> number;
  Text before;  // Its line, up to it.
};

Found LastInProse(Text text) {
  const size_t digit = text.find_last_of(kDigits);
  if (digit == Text::npos || IsBound(text)) return {};
  const Text line = AfterLast(text.substr(0, digit), "\n=");
  const size_t begin = digit - AfterLast(line, kSpaces).size();
  const size_t end = std::min(text.find_first_of(kSpaces, digit), text.size());
  Text word = text.substr(begin, end - begin);
  Text before = absl::StripAsciiWhitespace(line.substr(0, line.size() - (digit - begin)));

  // Some numbers take several words: 2 2/3 and 7 250 000.
  constexpr int kMostWords = 8;
  std::optional<Number> number;
  for (int words = 1; words < kMostWords; ++words) {
    const Text previous = AfterLast(before, kSpaces);
    if (previous.empty() || !absl::ascii_isdigit(previous.back())) break;
    const std::optional<Number> longer = WholeNumber(
        Unwrapped({previous.data(), static_cast<size_t>(word.end() - previous.begin())}));
    if (!longer) break;
    number = longer;
    before = absl::StripAsciiWhitespace(before.substr(0, before.size() - previous.size()));
  }
  if (!number) number = WholeNumber(Unwrapped(word));
  if (!number) number = NumberInWord(Unwrapped(word));

  const Text previous = AfterLast(before, kSpaces);
  const bool bullet =
      (before == "-" || before == "*") && (line.begin() == text.begin() || line.data()[-1] == '\n');
  const Text rest = absl::StripAsciiWhitespace(BeforeFirst(text.substr(end), "\n"));
  const bool closed = absl::StrContains(".,;:!?", word.back());
  const Text next = closed ? "" : Unwrapped(BeforeFirst(rest, kSpaces));
  const bool dash = next == "-" && Unwrapped(rest).size() > 3;  // Words follow, and no variable.
  if ((IsOperator(previous) && !bullet) || (IsOperator(next) && !dash) ||
      (ChangesNumber(next) && next != "or")) {
    return {};
  }
  return {number, before};
}

// The one number of a place that is meant for the answer alone. A sum may lead up to it.
std::optional<Number> OnlyNumber(Text text) {
  if (IsBound(text)) return std::nullopt;
  const size_t equals = text.rfind('=');
  if (equals != Text::npos && HasAny(text.substr(0, equals), {", ", " or ", " and ", "\\text"}) &&
      absl::StrContains(text.substr(0, equals), '=')) {
    return std::nullopt;  // As in x = 1, y = 2.
  }
  text = absl::StripAsciiWhitespace(AfterLast(text, "="));
  if (std::optional<Number> number = WholeNumber(text)) return number;
  const Found found = LastInProse(text);
  if (!found.number || HasDigit(text.substr(0, found.before.end() - text.begin())))
    return std::nullopt;
  return found.number;
}

// In a box, a letter beside a number is a variable, and `!` a factorial.
std::optional<Number> NumberInBox(Text box) {
  if (std::ranges::count(box, '=') > 1) return OnlyNumber(box);
  return IsBound(box) ? std::nullopt : WholeNumber(AfterLast(box, "="));
}

template <typename Unmarked>
std::optional<Number> FindNumber(Text text, Unmarked unmarked) {
  const std::optional<Text> box = LastBox(text);
  if (const size_t mark = text.rfind("####"); mark != Text::npos && !LastBox(text.substr(mark))) {
    // Markdown headings, as in "#### 1. Add", use the same mark.
    const Text rest = absl::StripAsciiWhitespace(text.substr(mark + 4));
    const Text line = BeforeFirst(rest, "\n");
    const bool is_heading = line != rest && absl::StrContains(line, ". ");
    if (auto number = WholeNumber(Unwrapped(line)); number && !is_heading) return number;
    if (line == rest && HasDigit(line) && !absl::ascii_isalpha(line[0]) && !box)
      return OnlyNumber(line);
  }
  if (box) return NumberInBox(*box);
  const size_t tag = text.rfind("<answer>");
  if (tag == Text::npos) return unmarked(text);
  text.remove_prefix(tag + 8);
  return OnlyNumber(text.substr(0, text.find("</answer>")));
}

}  // namespace

std::optional<Number> FinalNumber(Text text) {
  return FindNumber(JoinThousands(text), [](Text prose) {
    const std::optional<Number> whole = WholeNumber(prose);
    return whole ? whole : LastInProse(prose).number;
  });
}

std::optional<Number> ReferenceNumber(Text text) {
  // Accounts write a negative number as (3.5) or 3.5-.
  if (absl::EndsWith(text, "-") || (absl::StartsWith(text, "(") && absl::EndsWith(text, ")")))
    return std::nullopt;
  return FindNumber(JoinThousands(text), [](Text prose) {
    const Text line = AfterLast(prose, "\n");
    const std::string lower = absl::AsciiStrToLower(line);
    const Text before = absl::StripAsciiWhitespace(BeforeFirst(lower, "0123456789$-"));
    const bool is_range =
        before == ">" || absl::EndsWith(absl::StrCat(" ", before), " not") ||
        EndsWithAny(before, {" than", "than or equal to", "at least", "at most"}) ||
        HasAny(lower, {" or more", " or less", " or fewer"});
    return is_range ? std::nullopt : OnlyNumber(line);
  });
}

}  // namespace cohort
