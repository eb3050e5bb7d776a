#include "text/unicode/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

namespace cohort::unicode {
namespace {

constexpr char32_t kReplacement = 0xFFFD;
constexpr auto kCompose = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);

// Characters that normalising neither changes nor moves another past. The tokenizers library has
// the tables of Unicode 9, and these ranges hold the marks that came later. U+11A7 is here because
// utf8proc 2.8 drops it after a Hangul syllable.
constexpr std::pair<char32_t, char32_t> kInert[] = {
    {0x5C8, 0x5C9},     {0x7FD, 0x7FD},     {0x897, 0x8D3},     {0x9FE, 0x9FE},
    {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x11A7, 0x11A7},
    {0x1715, 0x1715},   {0x1ABF, 0x1AF0},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},
    {0x105C9, 0x105E4}, {0x10D24, 0x10F85}, {0x11070, 0x11070}, {0x1133B, 0x1133B},
    {0x11383, 0x113D0}, {0x1145E, 0x1145E}, {0x11839, 0x11A99}, {0x11D42, 0x1612F},
    {0x16D67, 0x16FF1}, {0x1D127, 0x1D128}, {0x1D250, 0x1D281}, {0x1E08F, 0x1E6F5}};

bool IsInert(char32_t character) {
  const auto* const range =
      std::ranges::lower_bound(kInert, character, {}, [](const auto& r) { return r.second; });
  return range != std::end(kInert) && range->first <= character;
}

utf8proc_ssize_t Read(std::string_view text, size_t at, utf8proc_int32_t& character) {
  return utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()) + at,
                          std::ssize(text) - at, &character);
}

int CombiningClass(utf8proc_int32_t character) {
  return utf8proc_get_property(character)->combining_class;
}

// Appends the composed form of the decomposed `characters`, and empties them. utf8proc's own
// ordering of marks is a bubble sort, so that step is done here.
void Compose(std::vector<utf8proc_int32_t>& characters, std::string& text) {
  for (auto run = characters.begin(); run != characters.end();) {
    run = std::find_if(run, characters.end(), CombiningClass);
    const auto end = std::find_if_not(run, characters.end(), CombiningClass);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, CombiningClass);
    run = end;
  }
  const auto count = utf8proc_normalize_utf32(characters.data(), std::ssize(characters), kCompose);
  for (utf8proc_ssize_t i = 0; i < count; ++i) Append(characters[i], text);
  characters.clear();
}

}  // namespace

char32_t Next(std::string_view text, size_t& at) {
  if (static_cast<unsigned char>(text[at]) < 0x80) return text[at++];
  utf8proc_int32_t character = 0;
  const utf8proc_ssize_t length = Read(text, at, character);
  at += std::max<utf8proc_ssize_t>(length, 1);
  return length > 0 ? character : kReplacement;
}

void Append(char32_t character, std::string& text) {
  std::array<utf8proc_uint8_t, 4> bytes;
  const auto length = utf8proc_encode_char(static_cast<utf8proc_int32_t>(character), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), length);
}

bool IsValid(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const size_t start = at;
    if (Next(text, at) == kReplacement && at == start + 1) return false;
  }
  return true;
}

bool IsWhiteSpace(char32_t character) {
  if ((character >= '\t' && character <= '\r') || character == 0x85) return true;
  const utf8proc_category_t category = utf8proc_category(static_cast<int>(character));
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool IsPrintable(char32_t character) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int>(character));
  return character == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

char32_t ToUpper(char32_t character) { return utf8proc_toupper(static_cast<int>(character)); }
char32_t ToLower(char32_t character) { return utf8proc_tolower(static_cast<int>(character)); }

std::string ToNfc(std::string_view text) {
  // Nothing below U+0300, whose first byte is 0xCC, ever changes.
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0xCC; })) {
    return std::string(text);
  }
  std::string result;
  std::vector<utf8proc_int32_t> pending;
  for (size_t at = 0; at < text.size();) {
    const char32_t character = Next(text, at);
    if (IsInert(character)) {
      Compose(pending, result);
      Append(character, result);
      continue;
    }
    std::array<utf8proc_int32_t, 4> parts;  // No canonical decomposition is longer.
    const auto count = utf8proc_decompose_char(static_cast<int>(character), parts.data(),
                                               parts.size(), kCompose, nullptr);
    pending.insert(pending.end(), parts.begin(), parts.begin() + count);
  }
  Compose(pending, result);
  return result;
}

size_t Find(std::string_view text, std::string_view part, size_t from) {
  if (from > text.size() || part.size() > text.size() - from) return std::string_view::npos;
  if (part.empty()) return from;
  const void* const found =
      memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found == nullptr ? std::string_view::npos : static_cast<const char*>(found) - text.data();
}

}  // namespace cohort::unicode
