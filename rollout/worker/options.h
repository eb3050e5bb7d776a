#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "runtime/rpc/access.h"

namespace cohort {

struct WorkerOptions {
  std::string learner;  // HOST:PORT
  ClientAccess access;
  std::string name;
  std::string advertise_host;  // Empty takes the interface that leads to the learner.
  std::optional<int> rank;     // Of a learner in this process.
  bool quiet = false;          // It leaves its connections and its errors for the leader to log.
  double speed = 1;
  absl::Duration peer_timeout = absl::Seconds(30);
  absl::Duration shard_timeout = absl::Minutes(5);
};

}  // namespace cohort
