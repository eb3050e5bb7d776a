#pragma once

#include <filesystem>
#include <string>

#include "absl/time/time.h"

namespace cohort::hub {

// What huggingface_hub's environment variables and token file say.
struct Settings {
  static Settings FromEnvironment();

  std::string endpoint;  // Without a final slash.
  std::string token;
  std::string token_source;     // For messages: its variable or its file.
  bool token_withheld = false;  // There is one, but it may not be sent, so `token` is empty.
  std::filesystem::path cache;
  std::string certificates;  // A file to trust in place of the system's, or empty.
  bool offline = false;
  bool show_progress = true;
  // How long the hub may stay silent, when asked about a file and when sending one.
  absl::Duration metadata_timeout;
  absl::Duration download_timeout;
};

}  // namespace cohort::hub
