#include "learner/batch/warnings.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "learner/batch/trend.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

constexpr size_t kSteps = 10;
// About where the mean of exp(|gap|) passes 1.05, the usual limit for bfloat16.
constexpr double kLargeGap = 0.05;

}  // namespace

double Warnings::RecentMean(const std::string& name, size_t begin, size_t count) const {
  Moments moments;
  for (size_t i = begin; i < recent_.size() && i - begin < count; ++i) {
    const Metrics& step = recent_[i];
    const auto found = step.find(name);
    if (found != step.end() && std::isfinite(found->second)) moments.Add(found->second);
  }
  return moments.mean();
}

std::vector<std::string> Warnings::AfterStep(const Metrics& step, const v1::Trend& trend) {
  recent_.push_back(step);
  if (recent_.size() > kSteps) recent_.pop_front();
  // A run's first step is on-policy, so its gap is that of rounding and dropout alone.
  first_.emplace("logprob_gap", RecentMean("logprob_gap"));
  if (recent_.size() < kSteps) return {};
  const double flat = RecentMean("frac_reward_zero_std");
  const double unscored = RecentMean("frac_unscored");
  const double cut_off = RecentMean("completions/clipped_ratio");
  const double entropy = RecentMean("entropy");
  const double gap = RecentMean("logprob_gap");
  first_.emplace("entropy", entropy);
  const bool solved = trend.first().flat() < 0.9 && Progress(trend) > 0.9;
  const bool shortening = RecentMean("completions/clipped_ratio", kSteps - 3) <
                          RecentMean("completions/clipped_ratio", 0, 3) - 0.1;
  // A limit of one token asks for a choice, and leaves no room for an end token.
  const bool limit_is_fine =
      (shortening && !raised_.contains("cut off")) || spec_.max_completion_length() == 1;

  std::vector<std::string> warnings;
  // The gap between the two levels keeps a metric that hovers from warning again and again.
  const auto watch = [&](const char* kind, double value, double raise, double clear,
                         const std::string& text) {
    if (value >= raise && raised_.insert(kind).second) warnings.push_back(text);
    if (value < clear) raised_.erase(kind);
  };
  const std::string rewards =
      absl::StrJoin(spec_.rewards(), " + ",
                    [](std::string* out, const v1::RewardSpec& reward) { *out += reward.name(); });
  // Groups without rewards are flat too, but for another cause.
  watch("unscored", unscored, 0.9, 0.6,
        absl::StrFormat("in the last %d steps, %.0f%% of completions got no reward: %s returned "
                        "None for them, or failed.",
                        kSteps, 100 * unscored, rewards));
  watch("flat", solved || spec_.has_teacher() || raised_.contains("unscored") ? 0 : flat, 0.9, 0.6,
        absl::StrFormat("in the last %d steps, %.0f%% of groups were flat: %s gave all their "
                        "completions the same reward (%.3g on average), which teaches nothing. The "
                        "task may be too easy or too hard, or the reward may be wrong.",
                        kSteps, 100 * flat, rewards, RecentMean("reward")));
  watch("cut off", limit_is_fine ? 0 : cut_off, 0.5, 0.3,
        absl::StrFormat("in the last %d steps, %.0f%% of completions were cut off at %s. "
                        "Raise max_completion_length.",
                        kSteps, 100 * cut_off, Counted(spec_.max_completion_length(), "token")));
  watch(
      "entropy",
      Progress(trend) > kLearning || spec_.has_teacher() ? 0 : first_["entropy"] / entropy, 10, 4,
      absl::StrFormat("entropy is collapsing: it has fallen from %.3g to %.3g nats a token, so the "
                      "model hardly explores. Lower learning_rate or "
                      "raise epsilon_high.",
                      first_["entropy"], entropy));
  watch("gap", gap / std::fmax(kLargeGap, 2 * first_["logprob_gap"]), 1, 0.5,
        absl::StrFormat("the log-prob gap between sampler and learner has grown from %.3g to %.3g. "
                        "Lower learning_rate or max_staleness, or set ratio_baseline: learner.",
                        first_["logprob_gap"], gap));
  return warnings;
}

}  // namespace cohort
