#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "data/readers/row_reader.h"
#include "data/readers/source_file.h"

namespace cohort {

// Parquet can only be decoded forwards from the start of a row group, which may hold gigabytes.
// So all of a dataset's files share one cursor, which decodes a few rows at a time and keeps the
// last few. Rows in order, and rows near the start of a group, come from the cursor. The first
// jump far into a group unpacks that group, once, into an unnamed scratch file where any row is one
// read away. Memory is then bounded by the file's largest pages, and time per row is constant.
class ParquetCursor;

std::shared_ptr<ParquetCursor> MakeParquetCursor(fs::path scratch_folder);

absl::StatusOr<std::unique_ptr<RowReader>> OpenParquet(SourceFile file,
                                                       std::shared_ptr<ParquetCursor> cursor);

}  // namespace cohort
