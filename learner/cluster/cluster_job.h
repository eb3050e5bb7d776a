#pragma once

#include "learner/cluster/cluster.h"
#include "runtime/base/job_control.h"

namespace cohort {

// One job's place on a cluster. It belongs to the job's thread.
class ClusterJob {
 public:
  using Results = absl::StatusOr<std::vector<v1::RankResult>>;
  // While one lives, no other job uses the ranks. They may nest.
  using Turn = std::shared_ptr<void>;

  // The arguments must outlive this.
  ClusterJob(Cluster& cluster, const JobControl& control);
  ClusterJob(const ClusterJob&) = delete;
  ~ClusterJob();

  uint64_t id() const { return id_; }
  const Cluster::Options& options() const { return cluster_.options(); }
  const RankGroup& ranks() const { return cluster_.ranks(); }
  WorkerHub& workers() { return cluster_.workers(); }

  // Fails if the job is asked to stop while it waits. Those ahead of it all have deadlines.
  absl::StatusOr<Turn> AwaitTurn(FairShare::Work work);
  // As FairShare's, for a job that has the turn.
  absl::Duration TimeToPause() { return cluster_.turns_.TimeToPause(id_, control_.weight()); }
  void Pause() { cluster_.turns_.Pause(id_, control_.weight(), control_.stop_requested); }
  // Returns once the jobs that now want the ranks have had them.
  void AwaitOthersTurns() { cluster_.turns_.AwaitOthers(id_, control_.stop_requested); }

  // As RankGroup's, each in a brief turn unless the job has one.
  Results Run(std::vector<v1::RankCommand> commands, const RankGroup::Stop& stop = {});
  Results RunOnAll(const v1::RankCommand& command, const RankGroup::Stop& stop = {}) {
    return Run(std::vector(ranks().size(), command), stop);
  }
  absl::Status RunLocally(v1::RankCommand command);

  absl::StatusOr<std::unique_ptr<RewardServers>> StartRewards(const v1::JobSpec& spec) const;

  void SetPhase(const char* phase);
  void SetGroupsReady(int groups);
  void SetLacksWorkers(bool lacks);
  // For the ranks' figures and the policy's version.
  void EditLastStep(const std::function<void(v1::ClusterStatus&)>& edit);

 private:
  absl::StatusOr<Turn> AwaitTurn(FairShare::Work work, const RankGroup::Stop& stop);

  Cluster& cluster_;
  const JobControl& control_;
  uint64_t id_ = 0;
  std::weak_ptr<void> turn_;
};

}  // namespace cohort
