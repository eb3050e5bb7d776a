#include "learner/cluster/cluster.h"

namespace cohort {

void Cluster::SetReady() {
  absl::MutexLock lock(&mutex_);
  ready_ = true;
}

v1::ClusterStatus Cluster::status() const {
  mutex_.Lock();
  v1::ClusterStatus status = last_step_;
  status.set_phase(ready_ || last_job_ > 0 ? "idle" : "starting");
  // The phase is the latest of any job's. One that loads beside others leaves the service ready.
  std::pair latest(false, began_);
  for (const auto& [id, job] : jobs_) {
    status.set_groups_ready(status.groups_ready() + job.groups_ready);
    status.set_jobs_without_workers(status.jobs_without_workers() + job.lacks_workers);
    const std::pair own(absl::string_view(job.phase) != "loading", job.phase_began);
    if (own < latest) continue;
    latest = own;
    status.set_phase(job.phase);
  }
  // A restart would bring no worker.
  const bool only_waits = !jobs_.empty() && status.jobs_without_workers() == std::ssize(jobs_);
  mutex_.Unlock();
  ranks_.Describe(status);
  const absl::Time last_progress = std::max(latest.second, workers_.Describe(status));
  if (status.phase() != "idle" && !only_waits) {
    status.set_seconds_since_progress(absl::ToDoubleSeconds(absl::Now() - last_progress));
  }
  return status;
}

}  // namespace cohort
