#include "runtime/base/strings.h"

#include <array>

#include "absl/strings/ascii.h"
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
  constexpr uint8_t kLeads[] = {0, 0xC0, 0xE0, 0xF0};
  const int extra = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>(kLeads[extra] | code >> 6 * extra);
  for (int i = extra - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

char32_t JoinSurrogates(char32_t high, char32_t low) {
  if (high >> 10 != 0x36 || low >> 10 != 0x37) return 0;
  return 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF));
}

std::string FromUtf16(absl::string_view bytes, bool big_endian) {
  const auto unit = [&](size_t at) -> char32_t {
    if (at + 2 > bytes.size()) return 0xD800;
    return static_cast<uint8_t>(bytes[at + !big_endian]) << 8 |
           static_cast<uint8_t>(bytes[at + big_endian]);
  };
  std::string text;
  for (size_t at = 0; at < bytes.size();) {
    const char32_t joined = JoinSurrogates(unit(at), unit(at + 2));
    AppendUtf8(joined != 0 ? joined : unit(at), text);
    at += joined != 0 ? 4 : 2;
  }
  return text;
}

}  // namespace cohort
