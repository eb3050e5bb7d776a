#pragma once

#include <memory>
#include <string>

#include "runtime/comm/collective.h"
#include "runtime/machine/rank_environment.h"

namespace cohort {

// How the ranks of a launcher come to share a Rendezvous. The master port is open to anyone, as
// torchrun has it, so it holds only a notice: rank 0's release, and where the Rendezvous is. The
// ranks work its token out from the notice and from a secret that they all have.
struct Gathering {
  // `host` is rank 0's address as the others reach it. A master port of 0 picks a free one.
  static absl::StatusOr<Gathering> Attend(const RankEnvironment& place, const std::string& host,
                                          const std::string& secret, absl::Duration timeout);

  Rendezvous rendezvous;
  int master_port;
  // On rank 0, keeps the master port open. Drop it once all ranks have come.
  std::shared_ptr<const void> notice;
};

}  // namespace cohort
