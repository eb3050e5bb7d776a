#pragma once

#include <functional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "learner/cluster/reward_hooks.h"
#include "learner/cluster/services.h"

namespace cohort {

// The ranks and workers that a leader runs its jobs on, one after another.
class Cluster {
 public:
  struct Options {
    int ranks = 1;
    bool colocated = false;  // Each rank has a worker in its process.
    Deadlines deadlines;
    // How many workers a job waits for before it begins. An error means that none will come.
    std::function<absl::StatusOr<int>()> expected_workers = [] { return 1; };
    StartRewards start_rewards;
  };

  Cluster(Options options, LocalRank local)
      : options_(std::move(options)),
        ranks_(std::move(local), options_.ranks, options_.deadlines),
        workers_(options_.deadlines, [this](absl::string_view cause) { ranks_.Abandon(cause); }),
        rank_service_(MakeRankService(ranks_, options_.deadlines.heartbeat)),
        rollout_service_(MakeRolloutService(workers_, options_.deadlines.heartbeat)) {
    SetPhase("starting");
  }

  const Options& options() const { return options_; }
  RankGroup& ranks() { return ranks_; }
  WorkerHub& workers() { return workers_; }
  grpc::Service* rank_service() { return rank_service_.get(); }
  grpc::Service* rollout_service() { return rollout_service_.get(); }

  // The rest is thread-safe.
  void SetPhase(const char* phase);
  void Edit(const std::function<void(v1::ClusterStatus&)>& edit);
  v1::ClusterStatus status() const;

 private:
  const Options options_;
  RankGroup ranks_;
  WorkerHub workers_;
  const std::shared_ptr<grpc::Service> rank_service_, rollout_service_;
  mutable absl::Mutex mutex_;
  v1::ClusterStatus status_ ABSL_GUARDED_BY(mutex_);
  absl::Time phase_began_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort
