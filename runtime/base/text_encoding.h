#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace cohort {

// UTF-8 or UTF-16, as the editors and shells that users save files with write them.
struct TextEncoding {
  // `head` is a file's first bytes. Without a byte-order mark, it starts with an ASCII character.
  static TextEncoding Of(absl::string_view head);

  // The result is invalid UTF-8 where `bytes` is invalid.
  std::string ToUtf8(std::string bytes) const;

  int mark_bytes = 0;
  int unit_bytes = 1;
  bool big_endian = false;
};

}  // namespace cohort
