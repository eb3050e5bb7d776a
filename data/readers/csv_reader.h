#pragma once

#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "data/readers/row_reader.h"
#include "data/readers/text_file.h"

namespace cohort {

// Reads a table separated by commas, semicolons, tabs or bars. The header is the line that has one
// of `key_columns`, in any case; that also settles the separator, and which lines are a title.
// Cells are strings, since guessing types would turn 007 into 7, and an empty cell is null.
// A row is bad if it has a spreadsheet's error in one of those or of `answer_columns`, or a decimal
// comma in one of the latter.
absl::StatusOr<std::unique_ptr<RowReader>> OpenCsv(TextFile file,
                                                   std::span<const std::string> key_columns,
                                                   std::span<const std::string> answer_columns);

}  // namespace cohort
