#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"

// The benchmark's jobs: published model shapes with random weights, prompts and rewards, and forced
// completion lengths. They are ordinary jobs, so they time the code that users' jobs run.
namespace cohort {

std::vector<std::string> WorkloadNames();

// Writes a model folder without weights, and fresh rows for each step, into `folder`. Returns the
// job, with paths that start there.
absl::StatusOr<v1::JobSpec> WriteWorkload(const std::string& name, int steps,
                                          const std::filesystem::path& folder);

}  // namespace cohort
