#pragma once

#include "absl/time/time.h"

namespace cohort {

// How long the leader waits for each kind of thing.
struct Deadlines {
  absl::Duration heartbeat = absl::Seconds(30);  // From a rank or a worker.
  absl::Duration adapter = absl::Seconds(60);    // For a worker to connect and receive one.
  absl::Duration collective = absl::Minutes(5);
  absl::Duration join = absl::Minutes(10);    // For all ranks to be there.
  absl::Duration stall = absl::Minutes(10);   // For a worker with prompts to sample a token.
  absl::Duration compute = absl::Hours(1);    // For a rank's share of a step.
  absl::Duration no_worker = absl::Hours(1);  // For a job to get a worker.
  absl::Duration load = absl::Hours(2);       // For a model to download and load.
};

// How often a wait looks up to see whether it should stop.
inline constexpr absl::Duration kPollInterval = absl::Milliseconds(50);

}  // namespace cohort
