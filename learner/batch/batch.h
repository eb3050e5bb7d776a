#pragma once

#include <span>
#include <vector>

#include "cohort/v1/rank.pb.h"
#include "learner/batch/rollout.h"

namespace cohort {

// What the ranks compute in one step.
struct Batch {
  std::vector<std::vector<double>> advantages;  // By group and sample.
  std::vector<v1::ComputeGradient> work;        // By rank.
  std::vector<int64_t> tokens;                  // By rank, with prompts.
  int64_t trained_tokens = 0;                   // Those that the loss counts.
};

// Under sft the rollouts have only their prompts, with the rows' answers in them.
// Each sample carries the whole step's divisor in its weight, so the ranks' gradients only add up.
Batch PlanBatch(const v1::JobSpec& spec, std::span<const Rollout> rollouts, int ranks,
                int micro_batch_tokens);

}  // namespace cohort
