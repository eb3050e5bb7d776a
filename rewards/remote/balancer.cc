#include "rewards/remote/balancer.h"

#include <algorithm>
#include <tuple>

namespace cohort {
namespace {

absl::Duration Doubled(absl::Duration first, int times, absl::Duration most) {
  return std::min(first * (1 << std::min(times, 20)), most);
}

}  // namespace

int Balancer::Begin(absl::Time now) {
  const auto cost = [now](const Address& address) {
    // After its rest, an address gets one call at a time until it answers.
    const bool avoid = address.failures > 0 && (now < address.rest_until || address.calls > 0);
    return std::tuple(avoid, address.calls, address.last_turn);
  };
  const auto best = std::ranges::min_element(addresses_, {}, cost);
  ++best->calls;
  best->last_turn = ++turn_;
  return best - addresses_.begin();
}

void Balancer::End(int address, bool healthy, absl::Time now) {
  Address& state = addresses_[address];
  --state.calls;
  state.rest_until = now + Doubled(absl::Seconds(1), state.failures, absl::Minutes(1));
  state.failures = healthy ? 0 : state.failures + 1;
}

bool Balancer::AnyHealthy() const {
  return std::ranges::any_of(addresses_,
                             [](const Address& address) { return address.failures == 0; });
}

absl::Duration Backoff(int retry, double jitter) {
  return Doubled(absl::Milliseconds(500), retry, absl::Seconds(15)) * (0.5 + jitter);
}

}  // namespace cohort
