#pragma once

#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/files.h"
#include "runtime/base/json_fwd.h"

// Tells which of a folder's or a repository's files hold a split, as the datasets library does.
namespace cohort {

// Which part to read of a folder that holds several.
struct SplitChoice {
  std::string name;  // Empty takes "train", or the one held-out split.
  bool held_out = false;
  std::string config;  // Of those in the card. Empty takes the default.
};

// In lower case, with its dot, and without a final .gz or .zst.
std::string Extension(const fs::path& path);

// By its name alone.
bool IsDataFile(const fs::path& path);

// Whether the datasets library takes this name of a file or a folder for that of a split.
bool NamesASplit(const std::string& name);

// `folder` is for messages.
absl::StatusOr<std::string> ChooseSplit(const fs::path& folder, const std::set<std::string>& splits,
                                        const SplitChoice& choice);

struct SplitFiles {
  std::vector<std::string> chosen;
  std::vector<std::string> left_out;  // Data files that no split has.
};

// As the `configs` of the card say, or else by their names. `files` start at `folder`, which is for
// messages.
absl::StatusOr<SplitFiles> ChooseFilesOf(const fs::path& folder, const Json& configs,
                                         std::vector<std::string> files, const SplitChoice& choice);

// The same for a hub repository.
absl::StatusOr<std::vector<std::string>> ChooseByCard(const Json& configs,
                                                      const std::vector<std::string>& files,
                                                      const std::string& config_name,
                                                      const SplitChoice& choice);

}  // namespace cohort
