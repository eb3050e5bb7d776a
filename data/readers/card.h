#pragma once

#include "absl/status/statusor.h"
#include "runtime/base/files.h"
#include "runtime/base/json_fwd.h"
#include "runtime/base/path_policy.h"

namespace cohort {

// The `configs` of a dataset's folder, as the hub's API gives them, or null. They are in the YAML
// that README.md starts with, or in .huggingface.yaml.
absl::StatusOr<Json> ReadCardConfigs(const fs::path& folder, const PathPolicy& policy);

}  // namespace cohort
