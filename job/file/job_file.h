#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"

namespace cohort {

inline constexpr int kMaxJobBytes = 1 << 20;

// Reads a YAML or JSON job file, applies `overrides` (each key=value), and completes the job with
// paths that start at the file's folder. An error names the line or the override.
absl::StatusOr<v1::JobSpec> LoadJob(const std::filesystem::path& file,
                                    const std::vector<std::string>& overrides = {});

// Makes the same checks, but returns the job as it is written, for a service to complete.
absl::StatusOr<v1::JobSpec> ReadJob(const std::filesystem::path& file,
                                    const std::vector<std::string>& overrides = {});

// ReadJob for a file's bytes. Errors call it `name`.
absl::StatusOr<v1::JobSpec> ParseJob(absl::string_view bytes, absl::string_view name,
                                     const std::vector<std::string>& overrides = {});

// ParseJob without the checks of values, for a caller that has settings of its own to add.
absl::StatusOr<v1::JobSpec> ParseSettings(absl::string_view bytes, absl::string_view name);

// Fills in every default, validates, and makes paths absolute, starting at `base`. Afterwards
// a model or a dataset is local if its path is absolute, and otherwise on the hub. Idempotent.
//
// These stay unset if the job does not give them: max_steps (then num_train_epochs is set), delta,
// gradient_checkpointing, min_pixels, max_pixels, model_revision, eval, benchmark, the dataset's
// prompt_column, system_prompt and split, and what an init_from adapter decides.
absl::Status CompleteJob(v1::JobSpec& job, const std::filesystem::path& base);

// LoadJob reads this back to the same spec. Rewards' tokens are left out.
std::string JobToYaml(const v1::JobSpec& job);

}  // namespace cohort
