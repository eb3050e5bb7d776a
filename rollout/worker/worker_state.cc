#include "rollout/worker/worker_state.h"

#include <utility>

namespace cohort {

void WorkerState::SetPhase(absl::string_view phase) {
  absl::MutexLock lock(&mutex_);
  if (phase != std::exchange(phase_, std::string(phase))) last_progress_ = absl::Now();
}

void WorkerState::Report(const v1::WorkerStatus& status) {
  absl::MutexLock lock(&mutex_);
  // A worker with nothing to decode is waiting for the learner, and is not stuck.
  const bool waiting = phase_ != "loading" && (status.decoding() == 0 || status.awaits_turn());
  if (waiting || status.generated_tokens() != status_.generated_tokens())
    last_progress_ = absl::Now();
  status_ = status;
}

v1::ClusterStatus WorkerState::status() const {
  absl::MutexLock lock(&mutex_);
  v1::ClusterStatus status;
  status.set_phase(phase_);
  status.set_seconds_since_progress(absl::ToDoubleSeconds(absl::Now() - last_progress_));
  status.set_policy_version(status_.policy_version());
  *status.add_workers() = status_;
  return status;
}

void WorkerState::AddDeviceFault(const absl::Status& fault) {
  absl::MutexLock lock(&mutex_);
  device_fault_.Update(fault);
}

absl::Status WorkerState::device_fault() const {
  absl::MutexLock lock(&mutex_);
  return device_fault_;
}

}  // namespace cohort
