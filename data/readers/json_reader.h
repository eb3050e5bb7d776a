#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "data/readers/row_reader.h"
#include "data/readers/text_file.h"

namespace cohort {

inline constexpr int kMaxObjectKeys = 10'000;
inline constexpr int kMaxRowValues = 10'000'000;

// Reads JSON Lines, an array of objects, or indented objects one after another. The content says
// which.
absl::StatusOr<std::unique_ptr<RowReader>> OpenJson(TextFile file);

// Parses JSON as Python writes it. NaN becomes null. Infinities, and integers that do not fit in
// 64 bits, become strings, so that no digit is lost.
absl::StatusOr<Json> ParseRowJson(absl::string_view text);

}  // namespace cohort
