#pragma once

#include <cstdint>
#include <memory>

#include "cohort/v1/rollout.pb.h"
#include "learner/batch/totals.h"

namespace cohort {

// A prompt, and the group that was sampled for it. Under sft none is.
struct Rollout {
  static Rollout Unsampled(int64_t serial, v1::Prompt prompt) {
    auto assignment = std::make_shared<v1::Assignment>();
    *assignment->mutable_prompt() = std::move(prompt);
    return {serial, std::move(assignment)};
  }

  // The prompt's position in the job's order of rows. It keys the group's random draws.
  int64_t serial = 0;
  std::shared_ptr<const v1::Assignment> assignment;
  v1::Group group;  // Without samples until it arrives.
  Rewards rewards;

  bool arrived() const { return group.samples_size() > 0; }
};

}  // namespace cohort
