#pragma once

#include "services/jobs/options.h"
#include "services/node/local_cluster.h"

namespace cohort {

// Trains the jobs on one set of processes, placed for the first, and prints how they compare. A job
// that fails does not stop the others. Returns the first failure.
absl::Status TrainSweep(std::vector<v1::JobSpec> specs, LocalClusterOptions cluster,
                        JobLimits limits, bool json, const std::function<bool()>& stop_requested);

}  // namespace cohort
