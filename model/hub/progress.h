#pragma once

#include <cstdint>
#include <string>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace cohort::hub {

// Shows a download on standard error: a bar on a terminal, and elsewhere a log line now and then.
// Thread-safe.
class Progress {
 public:
  Progress(std::string title, int64_t total_bytes, bool visible);
  ~Progress();

  // Counts bytes that were there already, or with a negative count, that were thrown away.
  void Skip(int64_t bytes);
  void Receive(int64_t bytes);

 private:
  void Show(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string title_;
  const int64_t total_;
  const bool visible_;
  const bool terminal_;
  const absl::Time start_;
  absl::Mutex mutex_;
  int64_t skipped_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t received_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time shown_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort::hub
