#include "learner/batch/metrics.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace cohort {
namespace {

// A reward server chooses its measures' names, so their number needs a bound.
constexpr size_t kMaxMeans = 256;

}  // namespace

double PassAtK(int samples, int passed, int k) {
  double none = 1;
  for (int drawn = 0; drawn < k; ++drawn) {
    none *= std::max(0.0, static_cast<double>(samples - passed - drawn) / (samples - drawn));
  }
  return 1 - none;
}

void RolloutStats::Add(const v1::Group& group) {
  const Rewards rewards = TotalRewards(spec_, group);
  int passed = 0;
  for (const std::optional<double>& reward : rewards) {
    reward_.Add(reward);
    highest_ = std::fmax(highest_, reward.value_or(NAN));
  }
  for (const std::optional<double>& reward : totals_.Add(group)) {
    unscored_ += !reward;
    passed += reward && *reward >= spec_.eval().pass_threshold();
  }
  if (const Moments own = MomentsOf({&rewards, 1}); own.count() > 0) {
    group_deviation_.Add(own.deviation());
  }
  flat_.Add(IsFlat(rewards));
  for (const int k : spec_.eval().pass_at_k()) {
    if (k <= group.samples_size()) pass_at_[k].Add(PassAtK(group.samples_size(), passed, k));
  }
  for (const v1::Sample& sample : group.samples()) {
    if (sample.has_episode()) episodes_.Add(sample.episode());
    length_.Add(sample.token_ids_size());
    longest_ = std::max(longest_, sample.token_ids_size());
    tokens_ += sample.token_ids_size();
    truncated_.Add(sample.truncated());
    staleness_.Add(version_ - sample.policy_version());
    stalest_ = std::max(stalest_, version_ - sample.policy_version());
  }
  for (int reward = 0; reward < spec_.rewards_size(); ++reward) {
    const std::string prefix = absl::StrCat("rewards/", spec_.rewards(reward).name(), "/");
    const v1::RewardOutcome& outcome = group.rewards(reward);
    Moments& scores = scores_[prefix];
    for (const v1::RewardScore& score : outcome.scores()) {
      if (score.has_value()) scores.Add(score.value());
      errors_[prefix + "errors"] += score.failed();
    }
    means_[prefix + "seconds"].Add(outcome.seconds());
    for (const auto& [name, value] : outcome.metrics()) {
      const std::string metric = absl::StrCat(prefix, "metrics/", name);
      if (means_.size() < kMaxMeans || means_.contains(metric)) means_[metric].Add(value);
    }
  }
}

Metrics RolloutStats::Common() const {
  const auto completions = static_cast<double>(length_.count());
  Metrics metrics = {{"completion_tokens", static_cast<double>(tokens_)},
                     {"completions/mean_length", length_.mean()},
                     {"completions/max_length", longest_},
                     {"completions/clipped_ratio", truncated_.mean()}};
  if (spec_.rewards_size() > 0)
    metrics["frac_unscored"] = static_cast<double>(unscored_) / completions;
  metrics.merge(episodes_.ToMetrics());
  metrics.insert(errors_.begin(), errors_.end());
  for (const auto& [name, values] : means_) metrics[name] = values.mean();
  for (const auto& [prefix, scores] : scores_) {
    metrics[prefix + "mean"] = scores.mean();
    metrics[prefix + "std"] = scores.deviation();
  }
  return metrics;
}

Metrics RolloutStats::ForStep() const {
  Metrics metrics = Common();
  metrics.insert({{"staleness/mean", staleness_.mean()}, {"staleness/max", stalest_}});
  if (spec_.rewards().empty()) return metrics;
  metrics.insert({{"reward", reward_.mean()},
                  {"reward_std", reward_.deviation()},
                  {"reward_group_std", group_deviation_.mean()},
                  {"frac_reward_zero_std", flat_.mean()}});
  return metrics;
}

Metrics RolloutStats::ForEvaluation() const {
  Metrics metrics = Common();
  if (spec_.rewards_size() > 0) metrics["reward"] = totals_.Mean();
  for (int reward = 0; reward < spec_.rewards_size() && flat_.count() > 0; ++reward) {
    const std::string prefix = absl::StrCat("rewards/", spec_.rewards(reward).name(), "/");
    metrics[prefix + "mean"] = scores_.at(prefix).MeanWith(
        totals_.WorstScore(reward), static_cast<int64_t>(errors_.at(prefix + "errors")));
  }
  metrics["rows"] = static_cast<double>(flat_.count());
  for (const auto& [k, chance] : pass_at_) metrics[absl::StrCat("pass@", k)] = chance.mean();
  return metrics;
}

}  // namespace cohort
