#include "runtime/base/text_encoding.h"

#include <iconv.h>

#include "absl/strings/match.h"
#include "runtime/base/status.h"

namespace cohort {

TextEncoding TextEncoding::Of(absl::string_view head) {
  if (absl::StartsWith(head, "\xEF\xBB\xBF")) return {.mark_bytes = 3};
  if (absl::StartsWith(head, "\xFF\xFE")) return {.mark_bytes = 2, .unit_bytes = 2};
  if (absl::StartsWith(head, "\xFE\xFF"))
    return {.mark_bytes = 2, .unit_bytes = 2, .big_endian = true};
  if (head.size() >= 2 && (head[0] == 0) != (head[1] == 0))
    return {.unit_bytes = 2, .big_endian = head[0] == 0};
  return {};
}

std::string TextEncoding::ToUtf8(std::string bytes) const {
  if (unit_bytes == 1) return bytes;
  const iconv_t converter = iconv_open("UTF-8", big_endian ? "UTF-16BE" : "UTF-16LE");
  COHORT_CHECK(converter != reinterpret_cast<iconv_t>(-1));
  std::string text(bytes.size() / 2 * 3, '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv(converter, &in, &unread, &out, &room);
  iconv_close(converter);
  text.resize(text.size() - room);
  return unread == 0 ? text : text + '\xFF';
}

}  // namespace cohort
