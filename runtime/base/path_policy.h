#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "absl/status/status.h"

namespace cohort {

// The folders that a job may name. The default allows every path.
class PathPolicy {
 public:
  PathPolicy() = default;
  // Picks paths within the roots that are refused too. It gets them with their links followed.
  using IsHidden = std::function<bool(const std::filesystem::path&)>;
  explicit PathPolicy(const std::vector<std::filesystem::path>& roots, IsHidden is_hidden = {});

  // Fails if the path, with its links followed, lies outside the roots. It need not exist.
  absl::Status Check(const std::filesystem::path& path) const;

 private:
  std::vector<std::filesystem::path> roots_;
  IsHidden is_hidden_;
};

// Where the path leads, even through a link whose target is missing. Empty for a loop of links.
std::filesystem::path FollowLinks(const std::filesystem::path& path);

// Whether `path` is `folder` or lies in it, going by their names alone.
bool IsWithin(const std::filesystem::path& path, const std::filesystem::path& folder);

}  // namespace cohort
