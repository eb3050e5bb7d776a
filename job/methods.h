#pragma once

#include <algorithm>
#include <string>

#include "absl/strings/string_view.h"
#include "cohort/v1/job.pb.h"

namespace cohort {

// One value of a job's method. The formulas are in docs/algorithm.md.
struct Method {
  absl::string_view name;
  bool samples;  // It trains on the policy's samples, and not on the rows' answers.
  bool needs_rewards;
  bool needs_teacher;
  int least_generations;
  double learning_rate;  // The default.
};

inline constexpr Method kMethods[] = {
    {"grpo", true, true, false, 2, 2e-5},
    {"sft", false, false, false, 1, 1e-4},
    {"distill", true, false, true, 1, 1e-4},
};

// The first for a job that names none of them.
inline const Method& MethodOf(const v1::JobSpec& job) {
  for (const Method& method : kMethods) {
    if (method.name == job.method()) return method;
  }
  return kMethods[0];
}

// Whether the job needs a rollout worker, if only for its held-out rewards.
inline bool Generates(const v1::JobSpec& job) {
  return MethodOf(job).samples || (job.has_eval() && job.rewards_size() > 0);
}

// Whether a sample has a gradient even if its advantage within its group is 0.
inline bool LearnsFromFlatGroups(const v1::JobSpec& job) {
  return job.beta() > 0 || job.has_teacher();
}

// Whether, with a mixture of experts, the learners take the experts that the sampler chose.
inline bool ReplaysRouting(const v1::JobSpec& job) {
  return MethodOf(job).samples && (job.routing_replay() || !job.has_routing_replay());
}

// Whether the learners compute a loss on the held-out rows.
inline bool HasHeldOutLoss(const v1::JobSpec& job) {
  return !MethodOf(job).samples || job.has_teacher();
}

// The held-out metric that decides the best checkpoint: "reward" or "loss".
inline std::string BestMetric(const v1::JobSpec& job) {
  if (job.has_metric_for_best_model()) return job.metric_for_best_model();
  const auto counts = [](const v1::RewardSpec& reward) { return reward.weight() != 0; };
  return HasHeldOutLoss(job) && std::ranges::none_of(job.rewards(), counts) ? "loss" : "reward";
}

// How many processes hold one copy of the model between them.
inline int ShardsOf(const v1::JobSpec& job) { return std::max(job.tensor_parallel_size(), 1); }

// Whether other jobs on its base model may run at the same time.
inline bool CanShare(const v1::JobSpec& job) {
  return ShardsOf(job) == 1 && !job.teacher().has_model();
}

}  // namespace cohort
