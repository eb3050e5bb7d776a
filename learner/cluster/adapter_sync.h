#pragma once

#include <functional>
#include <map>

#include "learner/cluster/cluster_job.h"

namespace cohort {

struct AdapterVersion {
  int number = 0;
  uint64_t checksum = 0;
};

// Brings the ranks' adapter to the workers. One in a rank's process reads it there. Each other has
// a link to one rank, both of whose ends are told of a transfer.
class AdapterSync {
 public:
  // The arguments must outlive this. `ranks_sum` says that split workers run in the ranks'
  // processes.
  AdapterSync(ClusterJob& job, RunWorkers& workers, bool ranks_sum)
      : job_(job),
        ranks_(job.ranks()),
        workers_(workers),
        timeout_(job.options().deadlines.adapter),
        ranks_sum_(ranks_sum) {}

  // Returns once every worker has `adapter` or is dropped, or with the error of `check`.
  absl::Status Run(AdapterVersion adapter, const std::function<absl::Status()>& check);

 private:
  std::string TransportOf(const RunWorkers::Member& member) const;
  // Returns the tickets of the links that are new.
  absl::StatusOr<std::map<uint64_t, std::string>> OpenLinks(
      const std::vector<RunWorkers::Member>& members);
  // Sends to `workers`, and closes the links of those that are no longer members.
  absl::Status Send(const std::vector<uint64_t>& workers);
  void CloseLinks();

  ClusterJob& job_;
  const RankGroup& ranks_;
  RunWorkers& workers_;
  const absl::Duration timeout_;
  const bool ranks_sum_;
  std::map<uint64_t, int> rank_of_worker_;
};

}  // namespace cohort
