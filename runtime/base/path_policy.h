#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/status.h"

namespace cohort {

// The folders that a job may name. The default allows every path.
class PathPolicy {
 public:
  PathPolicy() = default;
  explicit PathPolicy(const std::vector<std::filesystem::path>& roots);

  // Fails if the path, with its links followed, lies outside the roots. It need not exist.
  absl::Status Check(const std::filesystem::path& path) const;

 private:
  std::vector<std::filesystem::path> roots_;
};

}  // namespace cohort
