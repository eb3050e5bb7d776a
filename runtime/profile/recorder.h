#pragma once

#include <filesystem>

#include "absl/status/status.h"

namespace cohort {

// From now on this process writes into the folder when each of its ops ran, or on a GPU each of its
// kernels and copies. An op's calls of other ops count as its own. Call it once, before any runs.
absl::Status StartProfiling(bool gpu, const std::filesystem::path& folder);

}  // namespace cohort
