#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

// The image processor's settings, from processor_config.json as transformers 5 writes them, or else
// from preprocessor_config.json. An empty object if the folder has neither.
absl::StatusOr<Json> ReadImageProcessor(const std::filesystem::path& folder);

}  // namespace cohort
