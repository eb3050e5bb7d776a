#pragma once

#include "services/jobs/database.h"

namespace cohort {

inline constexpr int kStoreFormat = 3;

// Brings a new store, or one of an earlier format, to this one in a single transaction.
absl::Status UpgradeStore(Database& database);

}  // namespace cohort
