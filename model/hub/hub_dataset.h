#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

// Of a completed job, whose own paths are absolute.
inline bool IsHubDataset(const std::string& path) { return !path.starts_with('/'); }

// Picks the files to fetch from all of a repository's. `configs` is that list in its card, or null.
using ChooseFiles = std::function<absl::StatusOr<std::vector<std::string>>(
    const Json& configs, const std::vector<std::string>& files)>;

struct HubDataset {
  std::string commit;
  std::vector<std::filesystem::path> files;  // In the Hugging Face cache.
};

// As FindModel does for a model. A commit that has been fetched needs no network again.
absl::StatusOr<HubDataset> FetchDataset(const std::string& id, const std::string& revision,
                                        const ChooseFiles& choose,
                                        const std::function<bool()>& cancelled);

}  // namespace cohort
