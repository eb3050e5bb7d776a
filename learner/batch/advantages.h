#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "job/choice_settings.h"

namespace cohort {

// One group's rewards. A completion without one is unscored.
using Rewards = std::vector<std::optional<double>>;

// Whether the group gives no signal: its scores are equal, or fewer than two.
bool IsFlat(const Rewards& rewards);

// Unscored completions and flat groups get exactly 0.
std::vector<std::vector<double>> Advantages(std::span<const Rewards> groups, RewardScale scale);

// A running mean and standard deviation, by Welford's method. It computes in long double, in which
// no square of a double overflows.
class Moments {
 public:
  void Add(std::optional<double> value);

  int64_t count() const { return count_; }
  double mean() const;       // NaN without values.
  double deviation() const;  // With n - 1. 0 for one value, and NaN for none.
  // The mean, had `value` been added so many times more.
  double MeanWith(double value, int64_t times) const;

 private:
  friend std::vector<std::vector<double>> Advantages(std::span<const Rewards>, RewardScale);

  long double WideDeviation() const;

  int64_t count_ = 0;
  long double mean_ = 0;
  long double squares_ = 0;
};

Moments MomentsOf(std::span<const Rewards> groups);

}  // namespace cohort
