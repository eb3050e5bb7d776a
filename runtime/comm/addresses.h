#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "runtime/machine/rank_environment.h"

// How a process finds its own address.
namespace cohort {

// The address of this machine's interface that leads to `host`. Sends nothing.
absl::StatusOr<std::string> LocalAddressToward(const std::string& host);

// How other processes reach this rank when none was given: by the interface that leads to rank 0,
// or else by the host that the service listens on, which may be a wildcard.
absl::StatusOr<std::string> GuessOwnAddress(const RankEnvironment& place,
                                            const std::string& listen_host);

}  // namespace cohort
