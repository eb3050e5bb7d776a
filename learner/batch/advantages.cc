#include "learner/batch/advantages.h"

#include <algorithm>
#include <cmath>

namespace cohort {

void Moments::Add(std::optional<double> value) {
  if (!value) return;
  const long double step = *value - mean_;
  mean_ += step / ++count_;
  squares_ += step * (*value - mean_);
}

double Moments::mean() const { return count_ > 0 ? static_cast<double>(mean_) : NAN; }

double Moments::MeanWith(double value, int64_t times) const {
  return times == 0 ? mean()
                    : static_cast<double>(mean_ + (value - mean_) * times / (count_ + times));
}

long double Moments::WideDeviation() const {
  return count_ > 0 ? std::sqrt(squares_ / std::max<int64_t>(1, count_ - 1)) : NAN;
}

double Moments::deviation() const { return static_cast<double>(WideDeviation()); }

Moments MomentsOf(std::span<const Rewards> groups) {
  Moments moments;
  for (const Rewards& rewards : groups) {
    for (const std::optional<double>& reward : rewards) moments.Add(reward);
  }
  return moments;
}

bool IsFlat(const Rewards& rewards) { return !(MomentsOf({&rewards, 1}).deviation() > 0); }

std::vector<std::vector<double>> Advantages(std::span<const Rewards> groups, RewardScale scale) {
  constexpr double kEpsilon = 1e-4;
  const long double batch_deviation = MomentsOf(groups).WideDeviation();
  std::vector<std::vector<double>> advantages;
  for (const Rewards& rewards : groups) {
    const Moments group = MomentsOf({&rewards, 1});
    const long double deviation =
        scale == RewardScale::kBatch ? batch_deviation : group.WideDeviation();
    const long double divisor = scale == RewardScale::kNone ? 1 : deviation + kEpsilon;
    std::vector<double>& values = advantages.emplace_back();
    // Welford's mean of equal values is that value, so their advantages are exactly 0.
    for (const std::optional<double>& reward : rewards) {
      values.push_back(reward ? static_cast<double>((*reward - group.mean_) / divisor) : 0);
    }
  }
  return advantages;
}

}  // namespace cohort
