#include "runtime/base/strings.h"

#include <unicode/utf8.h>

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace cohort {

std::string WithCommas(int64_t value) {
  std::string digits = std::to_string(value);
  const int first_digit = value < 0 ? 1 : 0;
  for (int at = static_cast<int>(digits.size()) - 3; at > first_digit; at -= 3) {
    digits.insert(at, 1, ',');
  }
  return digits;
}

std::string Counted(int64_t count, absl::string_view noun) {
  return absl::StrCat(WithCommas(count), " ", noun, count == 1 ? "" : "s");
}

std::string HumanBytes(int64_t bytes) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  if (bytes < 1024) return absl::StrCat(bytes, " bytes");
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return absl::StrFormat("%.1f %s", value, kUnits[unit]);
}

std::string ToValidUtf8(absl::string_view bytes) {
  std::string text;
  size_t copied = 0;
  for (size_t at = 0; at < bytes.size();) {
    const size_t begin = at;
    UChar32 code = 0;
    U8_NEXT(bytes.data(), at, bytes.size(), code);
    if (code >= 0) continue;
    absl::StrAppend(&text, bytes.substr(copied, begin - copied), "\uFFFD");
    copied = at;
  }
  absl::StrAppend(&text, bytes.substr(copied));
  return text;
}

std::string Printable(absl::string_view text) {
  const std::string valid = ToValidUtf8(text);
  std::string shown;
  for (size_t at = 0; at < valid.size(); ++at) {
    const auto byte = static_cast<unsigned char>(valid[at]);
    const auto next = static_cast<unsigned char>(valid[at + 1]);
    const bool layout = byte == '\n' || byte == '\t' || (byte == '\r' && next == '\n');
    if (byte == 0xC2 && next < 0xA0) {
      absl::StrAppendFormat(&shown, "\\u%04x", next);
      ++at;
    } else if (absl::ascii_iscntrl(byte) && !layout) {
      absl::StrAppendFormat(&shown, "\\u%04x", byte);
    } else {
      shown += valid[at];
    }
  }
  return shown;
}

std::string OneLine(absl::string_view text) {
  const std::string printable = Printable(text);
  std::string shown;
  for (size_t at = 0; at < printable.size();) {
    UChar32 code = 0;
    U8_NEXT_UNSAFE(printable.data(), at, code);
    if (code < ' ' || (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069)) {
      absl::StrAppendFormat(&shown, "\\u%04x", code);
    } else {
      AppendUtf8(code, shown);
    }
  }
  return shown;
}

std::string Hanging(absl::string_view text) { return absl::StrReplaceAll(text, {{"\n", "\n  "}}); }

std::string KeepEnds(absl::string_view text, size_t max_bytes) {
  std::string valid = ToValidUtf8(text);
  if (valid.size() <= max_bytes) return valid;
  size_t head = max_bytes / 2;
  size_t tail = valid.size() - head;
  while ((valid[head] & 0xC0) == 0x80) --head;
  while ((valid[tail] & 0xC0) == 0x80) ++tail;
  return valid.replace(head, tail - head, " [...] ");
}

void AppendUtf8(char32_t code, std::string& text) {
  std::array<char, U8_MAX_LENGTH> bytes;
  size_t length = 0;
  U8_APPEND_UNSAFE(bytes, length, code);
  text.append(bytes.data(), length);
}

}  // namespace cohort
