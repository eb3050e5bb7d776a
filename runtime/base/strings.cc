#include "runtime/base/strings.h"

#include <array>

#include "absl/strings/str_format.h"

namespace cohort {

std::string WithCommas(int64_t value) {
  std::string digits = std::to_string(value);
  const int first_digit = value < 0 ? 1 : 0;
  for (int at = static_cast<int>(digits.size()) - 3; at > first_digit; at -= 3) {
    digits.insert(at, 1, ',');
  }
  return digits;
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
  text.reserve(bytes.size());
  for (size_t at = 0; at < bytes.size();) {
    const auto lead = static_cast<uint8_t>(bytes[at]);
    size_t wanted = 0;
    if (lead < 0x80) wanted = 1;
    if (lead >= 0xC2 && lead <= 0xF4) wanted = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    size_t length = 1;
    for (; length < wanted && at + length < bytes.size(); ++length, low = 0x80, high = 0xBF) {
      const auto next = static_cast<uint8_t>(bytes[at + length]);
      if (next < low || next > high) break;
    }
    if (length == wanted) {
      text.append(bytes.data() + at, length);
    } else {
      text += "\xEF\xBF\xBD";
    }
    at += length;
  }
  return text;
}

}  // namespace cohort
