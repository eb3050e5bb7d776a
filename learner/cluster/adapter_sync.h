#pragma once

#include <functional>
#include <map>

#include "learner/cluster/rank_group.h"
#include "learner/cluster/worker_hub.h"

namespace cohort {

struct AdapterVersion {
  int number = 0;
  uint64_t checksum = 0;
};

// Brings the ranks' adapter to the workers. One in a rank's process reads it there. Each other has
// a link to one rank, both of whose ends are told of a transfer.
class AdapterSync {
 public:
  // A transfer may take `timeout`.
  AdapterSync(RankGroup& ranks, WorkerHub& workers, absl::Duration timeout)
      : ranks_(ranks), workers_(workers), timeout_(timeout) {}

  // Before the first Run.
  void set_ranks_sum(bool sum) { ranks_sum_ = sum; }

  // Returns once every worker has `adapter` or is dropped, or with the error of `check`.
  absl::Status Run(AdapterVersion adapter, const std::function<absl::Status()>& check);

 private:
  std::string TransportOf(const WorkerHub::Member& member) const;
  // Returns the tickets of the links that are new.
  absl::StatusOr<std::map<uint64_t, std::string>> OpenLinks(
      const std::vector<WorkerHub::Member>& members);
  // Sends to `workers`, and closes the links of those that are no longer members.
  absl::Status Send(const std::vector<uint64_t>& workers);

  RankGroup& ranks_;
  WorkerHub& workers_;
  const absl::Duration timeout_;
  bool ranks_sum_ = false;
  std::map<uint64_t, int> rank_of_worker_;
};

}  // namespace cohort
