#include "learner/batch/totals.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace cohort {
namespace {

double Saturated(long double value) {
  return static_cast<double>(std::clamp<long double>(value, -DBL_MAX, DBL_MAX));
}

}  // namespace

Totals::Totals(const v1::JobSpec& spec) : spec_(spec) {
  for (const v1::RewardSpec& reward : spec.rewards()) worst_scores_.push_back(reward.weight() < 0);
}

Rewards Totals::Add(const v1::Group& group) {
  Rewards totals(group.samples_size());
  for (int sample = 0; sample < group.samples_size(); ++sample) {
    long double sum = 0;
    bool applies = false;
    std::vector<bool> failed(spec_.rewards_size());
    for (int reward = 0; reward < spec_.rewards_size(); ++reward) {
      const v1::RewardScore& score = group.rewards(reward).scores(sample);
      const double weight = spec_.rewards(reward).weight();
      failed[reward] = score.failed() && weight != 0;
      if (!score.has_value()) continue;
      double& worst = worst_scores_[reward];
      worst = weight < 0 ? std::max(worst, score.value()) : std::min(worst, score.value());
      sum += static_cast<long double>(weight) * score.value();
      applies |= weight != 0;
    }
    const bool whole = std::ranges::count(failed, true) == 0;
    if (whole && !applies) continue;
    double& lowest = lowest_.try_emplace(std::move(failed), DBL_MAX).first->second;
    lowest = std::min(lowest, Saturated(sum));
    if (whole) totals[sample] = Saturated(sum);
    whole_.Add(totals[sample]);
    failed_ += !whole;
  }
  return totals;
}

double Totals::Worst() const {
  double worst = DBL_MAX;
  for (const auto& [failed, lowest] : lowest_) {
    long double sum = lowest;
    for (int reward = 0; reward < spec_.rewards_size(); ++reward) {
      if (failed[reward])
        sum += static_cast<long double>(spec_.rewards(reward).weight()) * worst_scores_[reward];
    }
    worst = std::min(worst, Saturated(sum));
  }
  return worst;
}

double Totals::Mean() const { return whole_.MeanWith(Worst(), failed_); }

bool HasFailedScore(const v1::JobSpec& spec, const v1::Group& group, int sample) {
  for (int reward = 0; reward < spec.rewards_size(); ++reward) {
    if (spec.rewards(reward).weight() != 0 && group.rewards(reward).scores(sample).failed())
      return true;
  }
  return false;
}

bool AnyRewardDown(const v1::JobSpec& spec, const v1::Group& group) {
  for (int reward = 0; reward < spec.rewards_size(); ++reward) {
    if (spec.rewards(reward).weight() != 0 && group.rewards(reward).down()) return true;
  }
  return false;
}

Rewards TotalRewards(const v1::JobSpec& spec, const v1::Group& group) {
  if (AnyRewardDown(spec, group)) return Rewards(group.samples_size());
  Totals totals(spec);
  Rewards rewards = totals.Add(group);
  for (int sample = 0; sample < group.samples_size(); ++sample) {
    if (HasFailedScore(spec, group, sample)) rewards[sample] = totals.Worst();
  }
  return rewards;
}

}  // namespace cohort
