#pragma once

#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/files.h"
#include "runtime/base/json_fwd.h"

// Tells from names which files hold a split.
namespace cohort {

// Which part to read of a folder that holds several.
struct SplitChoice {
  std::string name;  // Empty takes "train", or the one held-out split.
  bool held_out = false;
};

// In lower case, with its dot, and without a final .gz or .zst.
std::string Extension(const fs::path& path);

// By its name alone.
bool IsDataFile(const fs::path& path);

// The split in a name such as data/train-00000-of-00002.parquet or test/part0.jsonl, or nothing.
std::string SplitInName(const fs::path& relative, const std::string& wanted);

// `folder` is for messages.
absl::StatusOr<std::string> ChooseSplit(const fs::path& folder, const std::set<std::string>& splits,
                                        const SplitChoice& choice);

// The data files among `files`, which are in `folder`, whose names have the split.
absl::StatusOr<std::vector<fs::path>> ChooseByNames(const fs::path& folder,
                                                    const std::vector<fs::path>& files,
                                                    const SplitChoice& choice);

// Of a hub repository, as the `configs` of its card say, or else by their names.
absl::StatusOr<std::vector<std::string>> ChooseByCard(const Json& configs,
                                                      const std::vector<std::string>& files,
                                                      const std::string& config_name,
                                                      const SplitChoice& choice);

}  // namespace cohort
