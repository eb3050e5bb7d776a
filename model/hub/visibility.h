#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "model/hub/cache.h"

namespace cohort::hub {

// Whether someone without a token can list the repository, and fetch the first of its files that
// `must_open` picks. Where the hub cannot be asked, its last answer stands. Under HF_HUB_OFFLINE,
// a model counts as public, since only the cache's owner can have put it there.
absl::StatusOr<bool> IsPublic(const Repository& repository,
                              const std::function<bool(const std::string&)>& must_open,
                              const std::function<bool()>& cancelled);

}  // namespace cohort::hub
