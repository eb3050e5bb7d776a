#include "learner/cluster/cluster.h"

#include "absl/time/clock.h"

namespace cohort {

void Cluster::SetPhase(const char* phase) {
  absl::MutexLock lock(&mutex_);
  status_.set_phase(phase);
  phase_began_ = absl::Now();
}

void Cluster::Edit(const std::function<void(v1::ClusterStatus&)>& edit) {
  absl::MutexLock lock(&mutex_);
  edit(status_);
}

v1::ClusterStatus Cluster::status() const {
  mutex_.Lock();
  v1::ClusterStatus status = status_;
  const absl::Time phase_began = phase_began_;
  mutex_.Unlock();
  ranks_.Describe(status);
  const absl::Time last_progress = std::max(phase_began, workers_.Describe(status));
  if (status.phase() != "idle") {
    status.set_seconds_since_progress(absl::ToDoubleSeconds(absl::Now() - last_progress));
  }
  return status;
}

}  // namespace cohort
