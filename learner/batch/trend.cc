#include "learner/batch/trend.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "job/methods.h"

namespace cohort {
namespace {

// The newest step's share of a moving average.
constexpr double kNewest = 0.3;

std::string WhyIdle(const v1::CheckpointState& state) {
  const v1::Trend::Level& recent = state.trend().recent();
  if (state.trend().unscored_steps() == state.step())
    return "no reward applied to any completion: each returned None, or left its value unset.";
  if (state.updates() == 0) return "no gradient was finite. Check the scale of the rewards.";
  if (recent.flat() < 1) {
    return state.job().mask_truncated_completions() && recent.cut_off() > 0
               ? "the completions that differed in reward were cut off, and so masked. Raise "
                 "max_completion_length."
               : "no step had both a gradient and a learning rate above 0.";
  }
  return absl::StrFormat(
      "every group was flat, with the same reward (%.3g on average) for all its completions. %s",
      recent.reward(),
      recent.cut_off() > 0.5 && recent.reward() <= 0
          ? "Most were cut off, so raise max_completion_length."
          : "The task is too easy or too hard, or the reward is wrong: try it with `cohort "
            "score`.");
}

}  // namespace

void FollowStep(const Metrics& step, double highest_reward, v1::Trend& trend) {
  const auto metric = [&](const char* name) {
    return step.contains(name) && std::isfinite(step.at(name)) ? step.at(name) : 0;
  };
  if (metric("grad_norm") == 0 || metric("learning_rate") == 0)
    trend.set_idle_steps(trend.idle_steps() + 1);
  if (step.contains("reward") && std::isnan(step.at("reward")))
    trend.set_unscored_steps(trend.unscored_steps() + 1);
  const bool first = !trend.has_first();
  const auto blend = [&](double before, const char* name) {
    return first ? metric(name) : std::lerp(before, metric(name), kNewest);
  };
  v1::Trend::Level& recent = *trend.mutable_recent();
  recent.set_reward(blend(recent.reward(), "reward"));
  recent.set_entropy(blend(recent.entropy(), "entropy"));
  recent.set_flat(blend(recent.flat(), "frac_reward_zero_std"));
  recent.set_cut_off(blend(recent.cut_off(), "completions/clipped_ratio"));
  trend.set_highest_reward(
      std::fmax(first ? metric("reward") : trend.highest_reward(), highest_reward));
  if (first) *trend.mutable_first() = recent;
}

double Progress(const v1::Trend& trend) {
  const double way = trend.highest_reward() - trend.first().reward();
  return way > 0 ? (trend.recent().reward() - trend.first().reward()) / way : 0;
}

std::string WarningOnAdapter(const v1::CheckpointState& state, int step) {
  const v1::Trend& trend = state.trend();
  const char* const untrained = state.job().lora().has_init_from()
                                    ? "the adapter is untrained, and equals lora.init_from: "
                                    : "the adapter is untrained: ";
  if (state.step() == 0) return absl::StrCat(untrained, "the run has taken no step.");
  if (trend.idle_steps() == state.step()) return untrained + WhyIdle(state);
  if (step == 0) {
    return absl::StrCat(untrained, "no held-out ", BestMetric(state.job()),
                        " beat that of step 0, which load_best_model_at_end ",
                        "delivers. Train for longer, or try another learning_rate.");
  }
  // Answers and teachers narrow the policy on purpose.
  if (HasHeldOutLoss(state.job())) return "";
  const v1::Trend::Level& recent = trend.recent();
  const bool narrowed = 10 * recent.entropy() < trend.first().entropy();
  const bool fell =
      recent.flat() > 0.9 && trend.first().flat() < 0.9 && recent.reward() < trend.first().reward();
  if (step != state.step() || Progress(trend) > kLearning || !(narrowed || fell)) return "";
  return absl::StrFormat(
      "the policy has collapsed: its reward went from %.3g to %.3g, and its entropy from %.3g to "
      "%.3g. The "
      "learning_rate was probably too high. Use an earlier checkpoint, or start again with a lower "
      "one.",
      trend.first().reward(), recent.reward(), trend.first().entropy(), recent.entropy());
}

}  // namespace cohort
