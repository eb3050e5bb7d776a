#pragma once

#include <cstdint>
#include <vector>

#include "absl/time/time.h"

namespace cohort {

// Spreads calls over a server's addresses. The least busy gets the next call, and one that has just
// failed is rested for as long as another works. Not thread-safe.
class Balancer {
 public:
  explicit Balancer(int addresses) : addresses_(addresses) {}

  // Chooses the address of a call, which End must follow.
  int Begin(absl::Time now);
  void End(int address, bool healthy, absl::Time now);

  // Whether some address has not failed since it last answered.
  bool AnyHealthy() const;

 private:
  struct Address {
    int calls = 0;     // Under way.
    int failures = 0;  // In a row.
    int64_t last_turn = 0;
    absl::Time rest_until = absl::InfinitePast();
  };

  std::vector<Address> addresses_;
  int64_t turn_ = 0;
};

// The wait before retry number `retry`, from 0. `jitter`, in [0, 1), keeps callers that failed
// together from coming back together.
absl::Duration Backoff(int retry, double jitter);

}  // namespace cohort
