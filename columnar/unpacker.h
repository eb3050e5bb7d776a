#pragma once

#include <memory>

#include "data/readers/source_file.h"

namespace cohort {

// Rows are read in any order, which a gzip or zstd stream does not allow. This unpacks such files
// into one scratch file, which lasts as long as any result.
class Unpacker {
 public:
  explicit Unpacker(fs::path scratch_folder) : scratch_folder_(std::move(scratch_folder)) {}

  absl::StatusOr<SourceFile> Unpack(SourceFile file);

 private:
  const fs::path scratch_folder_;
  std::shared_ptr<File> scratch_;
};

}  // namespace cohort
