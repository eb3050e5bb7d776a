#include "services/jobs/rate_limiter.h"

#include <algorithm>

namespace cohort {

bool RateLimiter::Allows(const std::string& client, absl::Duration now) {
  constexpr absl::Duration kBurst = absl::Seconds(2);
  const absl::MutexLock lock(&mutex_);
  if (now - last_sweep_ > kBurst) {
    std::erase_if(paid_until_, [&](const auto& entry) { return entry.second <= now; });
    last_sweep_ = now;
  }
  absl::Duration& paid_until = paid_until_[client];
  const absl::Duration with_this_call = std::max(paid_until, now) + interval_;
  if (with_this_call > now + kBurst) return false;
  paid_until = with_this_call;
  return true;
}

}  // namespace cohort
