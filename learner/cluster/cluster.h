#pragma once

#include <functional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "learner/cluster/fair_share.h"
#include "learner/cluster/services.h"
#include "rewards/reward_servers.h"

namespace cohort {

// The ranks and workers that a leader runs its jobs on.
class Cluster {
 public:
  struct Options {
    int ranks = 1;
    bool colocated = false;  // Each rank has a worker in its process.
    Deadlines deadlines;
    // How many workers a job waits for before it begins. An error means that none will come.
    std::function<absl::StatusOr<int>()> expected_workers = [] { return 1; };
    RewardServers::Options rewards;
    int most_jobs = 1;  // At once.
  };

  Cluster(Options options, LocalRank local)
      : options_(std::move(options)),
        ranks_(std::move(local), options_.ranks, options_.deadlines),
        workers_(options_.deadlines, [this](absl::string_view cause) { ranks_.Abandon(cause); }),
        rank_service_(MakeRankService(ranks_, options_.deadlines.heartbeat)),
        rollout_service_(MakeRolloutService(workers_, options_.deadlines.heartbeat)) {}

  const Options& options() const { return options_; }
  RankGroup& ranks() { return ranks_; }
  WorkerHub& workers() { return workers_; }
  grpc::Service* rank_service() { return rank_service_.get(); }
  grpc::Service* rollout_service() { return rollout_service_.get(); }

  // The rest is thread-safe.
  // Until this, or until a job has begun, the phase is "starting".
  void SetReady();
  v1::ClusterStatus status() const;

 private:
  friend class ClusterJob;

  struct JobStatus {
    const char* phase = "loading";
    absl::Time phase_began = absl::Now();
    int groups_ready = 0;
    bool lacks_workers = false;
  };

  const Options options_;
  RankGroup ranks_;
  WorkerHub workers_;
  FairShare turns_;
  const std::shared_ptr<grpc::Service> rank_service_, rollout_service_;
  mutable absl::Mutex mutex_;
  const absl::Time began_ = absl::Now();
  bool ready_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t last_job_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, JobStatus> jobs_ ABSL_GUARDED_BY(mutex_);
  v1::ClusterStatus last_step_ ABSL_GUARDED_BY(mutex_);  // Of any job.
};

}  // namespace cohort
