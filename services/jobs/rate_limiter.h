#pragma once

#include <map>
#include <string>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace cohort {

// Lets each client make `per_second` calls a second, in bursts of twice as many. Thread-safe.
class RateLimiter {
 public:
  explicit RateLimiter(int per_second) : interval_(absl::Seconds(1) / per_second) {}

  // `now` is read from a clock that never goes back.
  bool Allows(const std::string& client, absl::Duration now);

 private:
  const absl::Duration interval_;
  absl::Mutex mutex_;
  // When each client would have made its calls so far, had it kept to the rate.
  std::map<std::string, absl::Duration> paid_until_ ABSL_GUARDED_BY(mutex_);
  absl::Duration last_sweep_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort
