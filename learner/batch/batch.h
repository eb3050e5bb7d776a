#pragma once

#include <span>
#include <vector>

#include "cohort/v1/rank.pb.h"
#include "learner/batch/rollout.h"

namespace cohort {

// One copy of the model. All its ranks get the same work.
struct LearnerSize {
  double speed = 1;
  int micro_batch_tokens = 0;
  double prompt_saving = 0;  // Of its work on a prompt that was sampled in its own processes.
};

// What the learners compute in one step.
struct Batch {
  std::vector<std::vector<double>> advantages;  // By group and sample.
  std::vector<v1::ComputeGradient> work;        // By learner.
  std::vector<int64_t> tokens;                  // By learner, with prompts.
  int64_t trained_tokens = 0;                   // Those that the loss counts.
};

// Under sft the rollouts have only their prompts, with the rows' answers in them.
// Each sample carries the whole step's divisor in its weight, so the ranks' gradients only add up.
Batch PlanBatch(const v1::JobSpec& spec, std::span<const Rollout> rollouts,
                std::span<const LearnerSize> learners);

}  // namespace cohort
