#include "learner/cluster/cluster_job.h"

#include "runtime/base/status.h"
#include "runtime/base/subprocess.h"

namespace cohort {

ClusterJob::ClusterJob(Cluster& cluster, const JobControl& control)
    : cluster_(cluster), control_(control) {
  absl::MutexLock lock(&cluster_.mutex_);
  id_ = ++cluster_.last_job_;
  cluster_.jobs_[id_] = {};
}

ClusterJob::~ClusterJob() {
  cluster_.turns_.Forget(id_);
  absl::MutexLock lock(&cluster_.mutex_);
  cluster_.jobs_.erase(id_);
}

absl::StatusOr<ClusterJob::Turn> ClusterJob::AwaitTurn(FairShare::Work work) {
  return AwaitTurn(work, control_.stop_requested);
}

absl::StatusOr<ClusterJob::Turn> ClusterJob::AwaitTurn(FairShare::Work work,
                                                       const RankGroup::Stop& stop) {
  if (Turn held = turn_.lock()) return held;
  if (!cluster_.turns_.Acquire(id_, work, stop)) {
    RETURN_IF_ERROR(ranks().health());
    return absl::CancelledError("stopped while waiting for the learners");
  }
  const Turn turn(this, [this](void*) { cluster_.turns_.Release(id_, control_.weight()); });
  turn_ = turn;
  return turn;
}

ClusterJob::Results ClusterJob::Run(std::vector<v1::RankCommand> commands,
                                    const RankGroup::Stop& stop) {
  ASSIGN_OR_RETURN(const Turn turn, AwaitTurn(FairShare::Work::kBrief, stop));
  for (v1::RankCommand& command : commands) command.set_job(id_);
  return cluster_.ranks_.Run(std::move(commands), stop);
}

absl::Status ClusterJob::RunLocally(v1::RankCommand command) {
  ASSIGN_OR_RETURN(const Turn turn, AwaitTurn(FairShare::Work::kBrief, {}));
  command.set_job(id_);
  return cluster_.ranks_.RunLocally(std::move(command));
}

absl::StatusOr<std::unique_ptr<RewardServers>> ClusterJob::StartRewards(
    const v1::JobSpec& spec) const {
  RewardServers::Options own = options().rewards;
  own.cancelled = control_.stop_requested;
  const Subprocess::ErrorsTo output(control_.python_output_fd);
  return RewardServers::Start(spec, own);
}

void ClusterJob::SetPhase(const char* phase) {
  absl::MutexLock lock(&cluster_.mutex_);
  cluster_.jobs_.at(id_).phase = phase;
  cluster_.jobs_.at(id_).phase_began = absl::Now();
}

void ClusterJob::SetGroupsReady(int groups) {
  absl::MutexLock lock(&cluster_.mutex_);
  cluster_.jobs_.at(id_).groups_ready = groups;
}

void ClusterJob::SetLacksWorkers(bool lacks) {
  absl::MutexLock lock(&cluster_.mutex_);
  Cluster::JobStatus& status = cluster_.jobs_.at(id_);
  if (std::exchange(status.lacks_workers, lacks) && !lacks) status.phase_began = absl::Now();
}

void ClusterJob::EditLastStep(const std::function<void(v1::ClusterStatus&)>& edit) {
  absl::MutexLock lock(&cluster_.mutex_);
  edit(cluster_.last_step_);
}

}  // namespace cohort
