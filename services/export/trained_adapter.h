#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/files.h"

namespace cohort {

// An adapter, and what it must be used with.
struct TrainedAdapter {
  fs::path folder;       // A PEFT folder.
  std::string base;      // A hub id or a folder.
  std::string revision;  // Of a hub model. Empty if it is not known.
  std::optional<int64_t> min_pixels, max_pixels;
};

// `run` is a PEFT folder, a checkpoint, or an output folder. Of an output folder this takes the
// result, or the newest sound checkpoint if there is none yet. Changes nothing, so the job may run.
absl::StatusOr<TrainedAdapter> FindTrainedAdapter(const fs::path& run);

}  // namespace cohort
