#include "services/spec/encoding.h"

#include <algorithm>
#include <cstdint>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

void AppendUtf8(uint32_t code, std::string& text) {
  const int more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  const uint32_t lead = more == 0 ? 0 : 0xFF80 >> more;
  text += static_cast<char>(lead | code >> (6 * more));
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> (6 * i) & 0x3F));
}

bool IsPair(uint32_t high, uint32_t low) { return high >> 10 == 0x36 && low >> 10 == 0x37; }

uint32_t JoinPair(uint32_t high, uint32_t low) {
  return 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF));
}

// A lone surrogate or an odd byte becomes invalid UTF-8, which the caller then reports.
std::string FromUtf16(absl::string_view bytes, bool big_endian) {
  const auto unit = [&](size_t at) -> uint32_t {
    if (at + 2 > bytes.size()) return 0xDC00;
    return static_cast<uint8_t>(bytes[at + !big_endian]) << 8 |
           static_cast<uint8_t>(bytes[at + big_endian]);
  };
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 2) {
    const bool pair = at + 4 <= bytes.size() && IsPair(unit(at), unit(at + 2));
    AppendUtf8(pair ? JoinPair(unit(at), unit(at + 2)) : unit(at), text);
    if (pair) at += 2;
  }
  return text;
}

}  // namespace

absl::StatusOr<std::string> DecodeTextFile(absl::string_view bytes) {
  const bool long_enough = bytes.size() >= 2;
  const bool big = absl::StartsWith(bytes, "\xFE\xFF") || (long_enough && bytes[0] == 0);
  const bool little = absl::StartsWith(bytes, "\xFF\xFE") || (long_enough && bytes[1] == 0);
  std::string text = big || little ? FromUtf16(bytes, big) : std::string(bytes);
  text =
      absl::StrReplaceAll(absl::StripPrefix(text, "\xEF\xBB\xBF"), {{"\r\n", "\n"}, {"\r", "\n"}});

  const auto is_control = [](uint8_t c) { return c < ' ' && c != '\n' && c != '\t'; };
  const std::string valid = ToValidUtf8(text);
  const auto bad =
      std::min(std::ranges::find_if(text, is_control), std::ranges::mismatch(text, valid).in1);
  if (bad == text.end() && valid.size() == text.size()) return text;
  return InputError("line ", 1 + std::count(text.begin(), bad, '\n'),
                    ": this is not text in UTF-8 or UTF-16. Save the file as UTF-8.");
}

std::string JoinJsonSurrogates(std::string text) {
  if (!absl::StrContains(text, "\\u") || !ParseJson(text).ok()) return text;
  const auto escape = [&](size_t at) {
    uint32_t code = 0;
    const bool found = text.compare(at, 2, "\\u") == 0;
    return found && absl::SimpleHexAtoi(text.substr(at + 2, 4), &code) ? code : 0;
  };
  std::string joined;
  for (size_t at = 0; at < text.size();) {
    if (escape(at) != 0 && IsPair(escape(at), escape(at + 6))) {
      AppendUtf8(JoinPair(escape(at), escape(at + 6)), joined);
      at += 12;
    } else {
      const size_t length = text[at] == '\\' ? 2 : 1;
      joined.append(text, at, length);
      at += length;
    }
  }
  return joined;
}

}  // namespace cohort
