#include "model/hub/visibility.h"

#include <algorithm>

#include "model/hub/client.h"
#include "runtime/base/status.h"

namespace cohort::hub {

absl::StatusOr<bool> IsPublic(const Repository& repository,
                              const std::function<bool(const std::string&)>& must_open,
                              const std::function<bool()>& cancelled) {
  Settings settings = Settings::FromEnvironment();
  settings.token.clear();
  const Cache cache(settings.cache, repository);
  const fs::path mark = cache.Contents("public");
  const bool was_public = IsFile(mark);
  if (settings.offline) return was_public || repository.kind == "model";

  const Client client(settings, cache, repository, cancelled);
  const absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const Listing listing, client.List("main", /*retry=*/!was_public));
    const auto file = std::ranges::find_if(listing.files, must_open);
    if (file == listing.files.end()) return absl::OkStatus();
    return client.Describe(listing.commit, *file).status();
  }();
  // The cache may be read-only.
  if (absl::IsNotFound(status) || absl::IsPermissionDenied(status)) {
    std::error_code ignored;
    fs::remove(mark, ignored);
    return false;
  }
  if (absl::IsCancelled(status) || (!status.ok() && !was_public)) return status;
  if (!was_public && CreateFolders(mark.parent_path()).ok())
    WriteSharedFile(mark, "").IgnoreError();
  return true;
}

}  // namespace cohort::hub
