#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/files.h"
#include "runtime/base/path_policy.h"

namespace cohort {

// Which part to read of a folder that holds several.
struct SplitChoice {
  std::string name;  // Empty takes "train", or the one held-out split.
  bool held_out = false;
};

// The data files that some files, folders and globs stand for, in a fixed order. A folder is one
// that the datasets library saved, or one of data files, as in a dataset's repository.
absl::StatusOr<std::vector<fs::path>> ListDatasetFiles(std::span<const std::string> paths,
                                                       const SplitChoice& split,
                                                       const PathPolicy& policy);

// In lower case, with its dot.
std::string Extension(const fs::path& path);

}  // namespace cohort
