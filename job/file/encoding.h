#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace cohort {

// Turns a file as editors save it (UTF-8 or UTF-16, a byte-order mark, CRLF or CR) into UTF-8 with
// \n. Anything else is refused, with a message that starts "line N: ".
absl::StatusOr<std::string> DecodeTextFile(absl::string_view bytes);

// JSON writes a character beyond U+FFFF as two \u escapes, which YAML does not allow. If `text` is
// JSON, this replaces each pair by its character.
std::string JoinJsonSurrogates(std::string text);

}  // namespace cohort
