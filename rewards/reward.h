#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "rewards/scorer.h"
#include "text/answer.h"

namespace cohort {

// The completions of one prompt, as rewards see them.
struct RewardGroup {
  SampledText Sampled(const ScoredText& completion) const {
    return {completion.text,
            ThoughtOpenedBy(completion.lead_in.empty() ? prompt->text() : completion.lead_in),
            !completion.truncated};
  }

  std::shared_ptr<const v1::Prompt> prompt;
  std::vector<ScoredText> completions;
  int32_t step = 0;
  int32_t max_length = 0;  // The limit that they were sampled under, if not the job's.
  uint64_t id = 0;         // Of a group of episodes.
};

// One of a job's rewards. Thread-safe.
class Reward {
 public:
  virtual ~Reward() = default;

  // Blocks, for a bounded time. The outcome has one score for each completion; an error fails them
  // all.
  virtual absl::StatusOr<v1::RewardOutcome> Score(const RewardGroup& group) = 0;

  // Makes the calls under way, and all later ones, return soon.
  virtual void Cancel() {}
};

}  // namespace cohort
