#pragma once

#include <string>
#include <vector>

#include "cohort/v1/machine.pb.h"
#include "cohort/v1/status.pb.h"
#include "services/monitor/monitor.h"

namespace cohort {

// What the Monitor asks of the rest of the process, at one moment.
struct Snapshot {
  std::string role;
  std::string health;  // "loading", "ready" or "stuck".
  v1::ClusterStatus cluster;
  std::vector<v1::Job> jobs;
  v1::GetUsageResponse usage;
  int64_t last_failure = 0;
  std::vector<v1::GpuReading> gpus;
};

}  // namespace cohort
