#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

// The most that one row may take in its file. Its images together have the same limit.
inline constexpr int64_t kMaxRowBytes = int64_t{256} << 20;

// The rows of one file, in any order. Thread-safe.
class RowReader {
 public:
  virtual ~RowReader() = default;

  virtual int64_t size() const = 0;

  // An object, in which byte strings are binary values. kInvalidArgument is the fault of this row
  // alone, and its message does not say where the row is.
  virtual absl::StatusOr<Json> Read(int64_t row) const = 0;

  // As Read, for a pass in the rows' order that runs beside other reading and must not slow it.
  virtual absl::StatusOr<Json> ReadInPass(int64_t row) const;

  // Of all the file's bytes, if indexing had to read them.
  virtual std::optional<uint64_t> checksum() const { return std::nullopt; }

  // The line on which a row begins, from 1. Empty for a binary format.
  virtual std::optional<int64_t> Line(int64_t /*row*/) const { return std::nullopt; }
};

absl::Status CheckRowSize(int64_t bytes);

}  // namespace cohort
