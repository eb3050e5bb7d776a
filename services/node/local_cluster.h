#pragma once

#include "services/node/learner_node.h"

namespace cohort {

struct LocalClusterOptions {
  ProcessOptions process;
  LayoutOptions layout;
  std::string python;
  std::string http_address;
  ServerAccess http_access;
  bool log_json = false;
  int most_jobs = 1;  // At once.
  // For the monitor, if there are several jobs.
  std::function<std::vector<v1::Job>()> jobs;
  std::function<int64_t()> last_failure;
};

// Starts ranks and workers on this machine as one job needs them, with this process as the leader,
// and calls `work`. No process is left when this returns. If the ranks break, it ends this one too.
// Where it chooses to split the model, it sets the job's tensor_parallel_size.
absl::Status WithLocalCluster(const LocalClusterOptions& options, v1::JobSpec& spec,
                              const std::function<bool()>& stop_requested,
                              const std::function<absl::Status(LeaderNode&, Monitor&)>& work);

}  // namespace cohort
