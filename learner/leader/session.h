#pragma once

#include <map>
#include <memory>
#include <vector>

#include "learner/leader/cluster.h"
#include "learner/leader/reporter.h"
#include "learner/leader/resolve.h"

namespace cohort {

// A cluster's time with one job: the model loaded on every rank and worker, and the workers
// kept supplied with the current adapter.
class Session {
 public:
  struct Start {
    const ResolvedJob& job;
    const RunningRewards& rewards;  // They must outlive the session.
    v1::RowSizes rows;
    bool trains = true;
    std::filesystem::path checkpoint;
    int version = 0;
    int total_steps = 0;
  };

  Session(Cluster& cluster, const Reporter& reporter);
  ~Session();

  // Returns once the ranks hold the starting policy.
  absl::Status Load(const Start& start);
  // Waits until the expected workers have it too.
  absl::Status AwaitWorkers();

  // Takes the ranks' answers to a command that changed the adapter. Fails if they disagree.
  absl::Status Adopt(const std::vector<v1::RankResult>& results, int version);
  // Returns once every worker has the current adapter, or is dropped.
  absl::Status SyncWorkers();

  std::shared_ptr<const v1::Assignment> NewAssignment(v1::Prompt prompt,
                                                      const v1::Sampling& sampling,
                                                      uint64_t random_key, int step);
  void Submit(const Assignments& assignments) { cluster_.workers().Submit(assignments); }
  // Waits briefly for groups, and meanwhile takes new workers in.
  absl::StatusOr<std::vector<v1::Group>> Collect();

  Cluster& cluster() { return cluster_; }
  uint64_t fingerprint() const { return fingerprint_; }
  int micro_batch_tokens() const { return micro_batch_tokens_; }

 private:
  std::string TransportOf(const WorkerHub::Member& member) const;
  absl::StatusOr<std::map<uint64_t, std::string>> OpenLinks(
      const std::vector<WorkerHub::Member>& members);
  // Sends to `workers`, and closes the links of those that are no longer members.
  absl::Status SendAdapter(const std::vector<uint64_t>& workers);

  Cluster& cluster_;
  const Reporter& reporter_;
  const Deadlines& deadlines_;
  uint64_t fingerprint_ = 0;
  int micro_batch_tokens_ = 0;
  int version_ = 0;
  uint64_t checksum_ = 0;
  std::map<uint64_t, int> rank_of_worker_;
  uint64_t last_assignment_ = 0;
  absl::Time last_staffed_;
  bool told_of_waiting_ = false;
};

}  // namespace cohort
