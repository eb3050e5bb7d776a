#pragma once

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "cohort/v1/status.pb.h"

namespace cohort {

// What a worker's threads tell its probes and its loop of connections. Thread-safe.
class WorkerState {
 public:
  void SetPhase(absl::string_view phase);
  void Report(const v1::WorkerStatus& status);
  // Keeps the first that is not OK.
  void AddDeviceFault(const absl::Status& fault);

  v1::ClusterStatus status() const;
  absl::Status device_fault() const;

 private:
  mutable absl::Mutex mutex_;
  std::string phase_ ABSL_GUARDED_BY(mutex_) = "starting";
  absl::Time last_progress_ ABSL_GUARDED_BY(mutex_) = absl::Now();
  v1::WorkerStatus status_ ABSL_GUARDED_BY(mutex_);
  absl::Status device_fault_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort
