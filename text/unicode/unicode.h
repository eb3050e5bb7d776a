#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace cohort::unicode {

inline bool IsContinuation(char byte) { return (byte & 0xC0) == 0x80; }

// Reads the character at `at` and moves past it. An invalid byte gives U+FFFD.
char32_t Next(std::string_view text, size_t& at);
void Append(char32_t character, std::string& text);

bool IsValid(std::string_view text);

// Unicode's White_Space property.
bool IsWhiteSpace(char32_t character);
// Python's str.isprintable.
bool IsPrintable(char32_t character);
char32_t ToUpper(char32_t character);
char32_t ToLower(char32_t character);

// Normalisation form C, in O(n log n) however many combining marks follow each other.
std::string ToNfc(std::string_view text);

template <typename Predicate>
std::string_view StripStart(std::string_view text, Predicate strips) {
  for (size_t at = 0; !text.empty() && strips(Next(text, at)); at = 0) text.remove_prefix(at);
  return text;
}

template <typename Predicate>
std::string_view StripEnd(std::string_view text, Predicate strips) {
  while (!text.empty()) {
    size_t start = text.size() - 1;
    while (start > 0 && IsContinuation(text[start])) --start;
    if (size_t at = start; !strips(Next(text, at))) break;
    text = text.substr(0, start);
  }
  return text;
}

// Like std::string_view::find, but linear whatever the texts.
size_t Find(std::string_view text, std::string_view part, size_t from = 0);

}  // namespace cohort::unicode
