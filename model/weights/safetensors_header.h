#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace cohort {

struct TensorEntry {
  std::string dtype;  // As the format spells it, such as "BF16".
  std::vector<int64_t> shape;
  int64_t begin = 0;  // Byte offsets from the end of the header.
  int64_t end = 0;
};

using SafetensorsHeader = std::map<std::string, TensorEntry>;

// Parses the JSON that follows a file's first eight bytes. Every entry lies within `data_bytes`.
// Where the type is one that Cohort reads, its bytes also match its shape.
absl::StatusOr<SafetensorsHeader> ParseSafetensorsHeader(absl::string_view json,
                                                         int64_t data_bytes);

}  // namespace cohort
