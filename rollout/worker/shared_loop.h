#pragma once

#include "rollout/worker/decode_loop.h"

namespace cohort {

// The loop that a worker's runs decode in, for as long as one of them does. Thread-safe.
class SharedLoop {
 public:
  explicit SharedLoop(JobDevice& device) : device_(device) {}

  std::shared_ptr<DecodeLoop> Acquire(const JobDevice::Loaded& loaded,
                                      std::optional<ShardLine> line);
  // If no other run has the loop, its memory is free when this returns.
  void Release(std::shared_ptr<DecodeLoop> loop);
  // The counters cover the loops that have ended too.
  v1::WorkerStatus status() const;

 private:
  void Forget() ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);

  JobDevice& device_;
  absl::Mutex changing_;  // Held while a loop ends, which the heartbeat must not wait for.
  mutable absl::Mutex mutex_;
  std::shared_ptr<DecodeLoop> loop_ ABSL_GUARDED_BY(mutex_);
  int64_t earlier_tokens_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t earlier_preemptions_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace cohort
