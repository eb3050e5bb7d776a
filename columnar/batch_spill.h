#pragma once

#include <arrow/type_fwd.h>

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "runtime/base/files.h"

namespace cohort {

// Record batches in a file that has no name, so that it goes away however the process ends.
class BatchSpill {
 public:
  struct Place {
    int64_t offset;
    int64_t bytes;
  };

  static absl::StatusOr<BatchSpill> Create(const fs::path& folder);

  // One thread may append while any number read.
  absl::StatusOr<Place> Append(const arrow::RecordBatch& batch);
  absl::StatusOr<std::shared_ptr<arrow::RecordBatch>> Read(Place place) const;

 private:
  explicit BatchSpill(File file) : file_(std::move(file)) {}

  File file_;
};

}  // namespace cohort
