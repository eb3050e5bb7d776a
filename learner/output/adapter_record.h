#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "cohort/v1/checkpoint.pb.h"
#include "runtime/base/files.h"

namespace cohort {

inline constexpr const char* kAdapterRecordFile = "cohort.json";

// For the adapter of this step, in a run that has come as far as `state`.
v1::AdapterRecord RecordOf(const v1::CheckpointState& state, int step);

// From an adapter's folder or a checkpoint. Empty for an adapter from elsewhere.
absl::StatusOr<std::optional<v1::AdapterRecord>> ReadAdapterRecord(const fs::path& folder);

// The last step of which an output folder holds a checkpoint or an adapter, or 0.
int LastStepIn(const fs::path& run);

}  // namespace cohort
