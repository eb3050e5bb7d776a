#pragma once

#include <functional>
#include <optional>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"
#include "model/config/model_config.h"

namespace cohort {

struct ResolvedJob {
  v1::JobSpec spec;
  std::filesystem::path model_folder;  // Its weights may not be there yet.
  ModelConfig config;
  // The base that lora.init_from was trained on, if a new run starts from it and it says.
  std::optional<uint64_t> init_from_fingerprint;
};

// Decides what a job leaves open, so that all processes agree: the hub commit, the type and the
// settings of an init_from adapter. A run that resumes keeps those of `before`, which may be null.
absl::StatusOr<ResolvedJob> ResolveJob(v1::JobSpec spec, const v1::JobSpec* before, bool gpu,
                                       const std::function<bool()>& cancelled);

}  // namespace cohort
