#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "data/readers/splits.h"
#include "runtime/base/files.h"
#include "runtime/base/path_policy.h"

namespace cohort {

// In an output folder, this file's "entries" name what runs have written.
inline constexpr const char* kRunFilesList = ".cohort.json";

// The data files that some files, folders and globs stand for, in a fixed order. A folder is one
// that the datasets library saved, or one of data files, as in a dataset's repository.
// `left_out` gets the folders' data files that belong to no split.
absl::StatusOr<std::vector<fs::path>> ListDatasetFiles(std::span<const std::string> paths,
                                                       const SplitChoice& split,
                                                       const PathPolicy& policy,
                                                       std::vector<fs::path>* left_out = nullptr);

}  // namespace cohort
