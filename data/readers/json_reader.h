#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "data/readers/row_reader.h"
#include "data/readers/text_file.h"

namespace cohort {

// Reads JSON Lines, an array of objects, or indented objects one after another. The content says
// which.
absl::StatusOr<std::unique_ptr<RowReader>> OpenJson(TextFile file);

}  // namespace cohort
