#include "learner/plan/advantages.h"

#include <algorithm>
#include <cmath>

namespace cohort {

void Moments::Add(std::optional<double> value) {
  if (!value) return;
  const double step = *value - mean_;
  mean_ += step / static_cast<double>(++count_);
  squares_ += step * (*value - mean_);
}

double Moments::mean() const { return count_ > 0 ? mean_ : NAN; }

double Moments::deviation() const {
  return count_ > 0 ? std::sqrt(squares_ / std::max(1.0, static_cast<double>(count_ - 1))) : NAN;
}

Moments MomentsOf(std::span<const Rewards> groups) {
  Moments moments;
  for (const Rewards& rewards : groups) {
    for (const std::optional<double>& reward : rewards) moments.Add(reward);
  }
  return moments;
}

Rewards TotalRewards(const v1::JobSpec& spec, const v1::Group& group) {
  Rewards totals(group.samples_size());
  for (int sample = 0; sample < group.samples_size(); ++sample) {
    std::optional<double> total;
    bool failed = false;
    for (int reward = 0; reward < spec.rewards_size(); ++reward) {
      const v1::RewardScore& score = group.rewards(reward).scores(sample);
      failed |= score.failed();
      if (score.has_value())
        total = total.value_or(0) + spec.rewards(reward).weight() * score.value();
    }
    if (!failed && total && std::isfinite(*total)) totals[sample] = total;
  }
  return totals;
}

bool IsFlat(const Rewards& rewards) { return !(MomentsOf({&rewards, 1}).deviation() > 0); }

std::vector<std::vector<double>> Advantages(std::span<const Rewards> groups,
                                            const std::string& scale) {
  constexpr double kEpsilon = 1e-4;
  const double batch_deviation = MomentsOf(groups).deviation();
  std::vector<std::vector<double>> advantages;
  for (const Rewards& rewards : groups) {
    const Moments group = MomentsOf({&rewards, 1});
    const double divisor =
        scale == "none" ? 1 : (scale == "batch" ? batch_deviation : group.deviation()) + kEpsilon;
    std::vector<double>& values = advantages.emplace_back();
    // Welford's mean of equal values is that value, so their advantages are exactly 0.
    for (const std::optional<double>& reward : rewards) {
      values.push_back(reward ? (*reward - group.mean()) / divisor : 0);
    }
  }
  return advantages;
}

}  // namespace cohort
