#pragma once

#include <span>

#include "cohort/v1/checkpoint.pb.h"
#include "learner/leader/session.h"

namespace cohort {

struct StepResult {
  Metrics metrics;
  std::vector<std::vector<double>> advantages;
  int64_t updates = 0;  // Those of the step's iterations that were not skipped.
};

// Has the ranks learn from the groups of the step after `state`. `state_known` is false while rank
// 0 may or may not have taken the step, and stays so if that fails: there is nothing safe to save.
absl::StatusOr<StepResult> LearnStep(Session& session, const v1::CheckpointState& state,
                                     std::span<const Rollout> rollouts, double learning_rate,
                                     const RankGroup::Stop& stop, bool& state_known);

}  // namespace cohort
