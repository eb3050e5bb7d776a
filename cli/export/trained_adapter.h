#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "cohort/v1/checkpoint.pb.h"
#include "runtime/base/files.h"

namespace cohort {

// An adapter, and what it must be used with.
struct TrainedAdapter {
  fs::path folder;  // A PEFT folder.
  v1::AdapterRecord record;
};

// `run` is a PEFT folder, a checkpoint, or an output folder. Of an output folder this takes the
// result, or the newest sound checkpoint if the run has not finished. Changes nothing, so the job
// may run.
absl::StatusOr<TrainedAdapter> FindTrainedAdapter(const fs::path& run);

// The folder of the adapter's base, or of `given` unless that is empty. The record then names it.
absl::StatusOr<fs::path> FindBase(v1::AdapterRecord& adapter, const std::string& given,
                                  bool weights, const std::function<bool()>& cancelled);

// Fails if `base` is not the model that the adapter was trained on.
absl::Status CheckBase(const TrainedAdapter& adapter, const fs::path& base,
                       const std::function<bool()>& cancelled);

}  // namespace cohort
