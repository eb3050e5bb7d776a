#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cohort/v1/rollout.pb.h"

namespace cohort {

// One group's rewards. A completion without one is unscored.
using Rewards = std::vector<std::optional<double>>;

// The weighted sums. One failed reward leaves a completion unscored, as does none that applies.
Rewards TotalRewards(const v1::JobSpec& spec, const v1::Group& group);

// Whether the group gives no signal: its scores are equal, or fewer than two.
bool IsFlat(const Rewards& rewards);

// `scale` is a job's scale_rewards. Unscored completions and flat groups get exactly 0.
std::vector<std::vector<double>> Advantages(std::span<const Rewards> groups,
                                            const std::string& scale);

// A running mean and standard deviation, by Welford's method.
class Moments {
 public:
  void Add(std::optional<double> value);

  int64_t count() const { return count_; }
  double mean() const;       // NaN without values.
  double deviation() const;  // With n - 1. 0 for one value, and NaN for none.

 private:
  int64_t count_ = 0;
  double mean_ = 0;
  double squares_ = 0;
};

Moments MomentsOf(std::span<const Rewards> groups);

}  // namespace cohort
