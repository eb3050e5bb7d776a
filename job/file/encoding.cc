#include "job/file/encoding.h"

#include <unicode/utf16.h>

#include <algorithm>
#include <cstdint>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "runtime/base/text_encoding.h"

namespace cohort {

absl::StatusOr<std::string> DecodeTextFile(absl::string_view bytes) {
  const TextEncoding encoding = TextEncoding::Of(bytes);
  std::string text = encoding.ToUtf8(std::string(bytes.substr(encoding.mark_bytes)));
  text = absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});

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
    if (U16_IS_LEAD(escape(at)) && U16_IS_TRAIL(escape(at + 6))) {
      AppendUtf8(U16_GET_SUPPLEMENTARY(escape(at), escape(at + 6)), joined);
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
