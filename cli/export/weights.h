#pragma once

#include "absl/status/status.h"
#include "cli/export/export.h"
#include "model/config/model_config.h"

namespace cohort {

// The two differ for the tower of Gemma 3.
enum class AdapterNames { kPeft, kVllm };

// Copies the tensors of a PEFT folder, as float32, after checking that they fit the model.
absl::Status WriteAdapterWeights(const fs::path& adapter, const ModelConfig& model,
                                 const fs::path& destination, AdapterNames names);

// The share of an update that merging may round away unasked.
inline constexpr double kMostRoundingError = 0.01;

// The size of what a merge in `options.dtype` would round away, as a share of the update's.
absl::StatusOr<double> RoundingError(const fs::path& adapter, const ModelConfig& model,
                                     const fs::path& base, const ExportOptions& options);

// Writes the base's weight files with scale * B A added to each adapted matrix. Holds one shard in
// memory at a time. A quantised model is written with the values of its codes. Warns if rounding to
// their type loses much of the update.
absl::Status WriteMergedWeights(const fs::path& adapter, const ModelConfig& model,
                                const fs::path& base, const ExportOptions& options);

}  // namespace cohort
