#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "absl/status/statusor.h"

namespace cohort {

struct ModelFolder {
  std::filesystem::path path;
  std::string commit;  // Empty for a local folder.
};

struct HubOptions {
  std::string revision;  // A branch, a tag or a commit. Empty is "main".
  bool weights = true;   // Without, only the config, tokenizer and processor files are fetched.
  std::function<bool()> cancelled;  // Polled while waiting. The error is then kCancelled.
};

// Returns the folder of that name if there is one. Otherwise the name is a hub id, and the result
// is its snapshot in the Hugging Face cache, with the files that are missing downloaded first.
// Honours huggingface_hub's variables and shares its cache and locks. When the hub is out of
// reach, a whole snapshot in the cache is used.
absl::StatusOr<ModelFolder> FindModel(const std::string& id_or_folder, const HubOptions& options);

}  // namespace cohort
