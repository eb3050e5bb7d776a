#include "runtime/base/path_policy.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "runtime/base/files.h"

namespace cohort {
namespace {

// Follows links as the kernel would. Unlike weakly_canonical it also follows a link whose target is
// missing, since writing through that link would create the target. Empty for a loop of links.
fs::path Resolve(const fs::path& path, int& links_left) {
  fs::path resolved;
  for (const fs::path& part : fs::absolute(path)) {
    if (part == "." || part.empty()) continue;
    resolved = part == ".." ? resolved.parent_path() : resolved / part;
    std::error_code not_a_link;
    const fs::path target = fs::read_symlink(resolved, not_a_link);
    if (not_a_link) continue;
    if (--links_left < 0) return {};
    resolved = Resolve(resolved.parent_path() / target, links_left);
    if (resolved.empty()) return {};
  }
  return resolved;
}

}  // namespace

fs::path FollowLinks(const fs::path& path) {
  int links_left = 40;
  return path.empty() ? path : Resolve(path, links_left);
}

bool IsWithin(const fs::path& path, const fs::path& folder) {
  return !folder.empty() && std::ranges::mismatch(folder, path).in1 == folder.end();
}

PathPolicy::PathPolicy(const std::vector<fs::path>& roots, IsHidden is_hidden)
    : is_hidden_(std::move(is_hidden)) {
  for (const fs::path& root : roots) roots_.push_back(FollowLinks(root));
}

absl::Status PathPolicy::Check(const fs::path& path) const {
  if (roots_.empty()) return absl::OkStatus();
  const fs::path resolved = FollowLinks(path);
  const auto contains = [&](const fs::path& root) { return IsWithin(resolved, root); };
  const bool has_nul = path.native().find('\0') != std::string::npos;
  if (!has_nul && std::ranges::any_of(roots_, contains)) {
    if (!is_hidden_ || !is_hidden_(resolved)) return absl::OkStatus();
    return absl::PermissionDeniedError(
        absl::StrCat(path.string(), " belongs to another user, or to the service"));
  }
  return absl::PermissionDeniedError(
      absl::StrCat(path.string(), " leads outside the folders that this service may use"));
}

}  // namespace cohort
