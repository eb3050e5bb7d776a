#pragma once

#include <arrow/result.h>
#include <arrow/type_fwd.h>

#include <cstdint>
#include <memory>
#include <stdexcept>

#include "absl/status/statusor.h"
#include "runtime/base/json_fwd.h"
#include "runtime/base/status.h"

// What the Parquet and Arrow readers share. Parquet's library throws, so both turn Arrow's statuses
// into exceptions too, and catch them in one place.
namespace cohort {

inline void OrThrow(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <typename T>
T OrThrow(arrow::Result<T> result) {
  OrThrow(result.status());
  return std::move(result).ValueUnsafe();
}

// An exception means that the file is damaged, which skipping a row would not mend.
template <typename Function>
auto CatchingDamage(const char* format, Function function) -> decltype(function()) {
  try {
    return function();
  } catch (const std::exception& error) {
    return absl::FailedPreconditionError(
        absl::StrCat("the ", format, " file is damaged or cut short (", error.what(), ")"));
  }
}

// The batch must have been validated.
absl::StatusOr<Json> RowToJson(const arrow::RecordBatch& batch, int64_t row);

}  // namespace cohort
