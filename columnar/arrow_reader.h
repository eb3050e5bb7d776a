#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "data/readers/row_reader.h"
#include "data/readers/source_file.h"

namespace cohort {

// Reads Arrow's stream format, which the datasets library saves, and its file format.
absl::StatusOr<std::unique_ptr<RowReader>> OpenArrow(SourceFile file);

}  // namespace cohort
