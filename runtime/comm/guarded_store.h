#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "runtime/rpc/access.h"

// A c10d store that only those with its token can reach. c10d's own TCPStore admits anyone, and
// what passes through it, such as NCCL's ids, lets a stranger into the group.
namespace cohort {

// Serves it for as long as the result lives. `address` gets the port that was picked.
absl::StatusOr<c10::intrusive_ptr<c10d::Store>> ServeGuardedStore(Address& address,
                                                                  const std::string& token,
                                                                  absl::Duration timeout);

// As c10d's stores do, the result throws when a call fails or a wait runs out.
absl::StatusOr<c10::intrusive_ptr<c10d::Store>> JoinGuardedStore(const std::string& address,
                                                                 const std::string& token,
                                                                 absl::Duration timeout);

}  // namespace cohort
