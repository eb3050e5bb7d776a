#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "data/readers/row_reader.h"
#include "data/readers/source_file.h"

// The way to columnar/, the library of all that needs Arrow. Arrow's C++ interface changes with
// each pyarrow, so that library is loaded only for a file that needs it.
namespace cohort {

// For the files of one dataset.
class ColumnarReaders {
 public:
  // Scratch files go in `scratch_folder` if that exists by then, else in the temporary folder.
  static absl::StatusOr<std::unique_ptr<ColumnarReaders>> Load(const fs::path& scratch_folder);
  virtual ~ColumnarReaders() = default;

  virtual absl::StatusOr<std::unique_ptr<RowReader>> ReadParquet(SourceFile file) = 0;
  virtual absl::StatusOr<std::unique_ptr<RowReader>> ReadArrow(SourceFile file) = 0;
  // For a gzip or zstd file.
  virtual absl::StatusOr<SourceFile> Unpack(SourceFile file) = 0;
};

absl::StatusOr<std::string> ArrowVersion();

// What the library exports, as `cohort_columnar`.
struct ColumnarEntries {
  std::unique_ptr<ColumnarReaders> (*new_readers)(const fs::path& scratch_folder);
  std::string (*arrow_version)();
};

}  // namespace cohort
