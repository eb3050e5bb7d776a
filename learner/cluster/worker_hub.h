#pragma once

#include "learner/cluster/run_workers.h"

namespace cohort {

// The leader's side of the workers' streams. Every worker is offered every run, and one that a run
// drops is lost to all. Thread-safe.
class WorkerHub {
 public:
  // `lose_ranks` is called if shards in the learners' processes fall out of step.
  explicit WorkerHub(const Deadlines& deadlines,
                     std::function<void(absl::string_view)> lose_ranks = {})
      : deadlines_(deadlines), lose_ranks_(std::move(lose_ranks)) {}

  // A worker's stream. `send` must not block, and is not called after Leave. Receive fails once the
  // worker is dropped, with what it should be told.
  absl::StatusOr<uint64_t> Join(const v1::WorkerHello& hello,
                                std::function<void(v1::LeaderMessage)> send);
  absl::Status Receive(uint64_t worker, v1::WorkerMessage& message);
  void Leave(uint64_t worker, absl::string_view reason);

  // Workers in other processes begin to load. The result lasts until EndRun. No id is used twice.
  RunWorkers& BeginRun(uint64_t id, v1::StartRollout start, int vocabulary);
  void EndRun(uint64_t id);

  // Fills in the workers and the groups that are out. Returns when a worker last made progress.
  absl::Time Describe(v1::ClusterStatus& status) const;

 private:
  struct Peer {
    v1::WorkerHello hello;
    std::function<void(v1::LeaderMessage)> send;
    v1::WorkerStatus status;
    absl::Status dropped;  // By a run that has ended.
  };

  const Deadlines deadlines_;
  const std::function<void(absl::string_view)> lose_ranks_;
  mutable absl::Mutex mutex_;  // Taken before a run's.
  std::map<uint64_t, Peer> peers_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_peer_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, RunWorkers> runs_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_progress_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace cohort
