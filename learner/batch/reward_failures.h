#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "cohort/v1/rollout.pb.h"

namespace cohort {

// How often work is done again because a reward failed on most of it, before the job stops.
inline constexpr int kRewardRounds = 3;

// Counts the scores and the episodes that failed.
class RewardFailures {
 public:
  // `spec` must outlive this.
  explicit RewardFailures(const v1::JobSpec& spec) : spec_(spec), counts_(spec.rewards_size()) {}

  void Add(const v1::Group& group);
  // Whether a reward with a weight failed on all of the group, which then teaches nothing, or
  // most of its episodes failed before the policy had a turn.
  bool IsLost(const v1::Group& group) const;
  // An error if a reward lost most groups, since the rest would be a biased sample.
  absl::Status Check() const;
  // One for each reward that failed at all. `where` is as in "step 3".
  std::vector<std::string> Warnings(const std::string& where) const;

 private:
  // Of completions.
  struct Count {
    int64_t failed = 0;
    int64_t lost = 0;
    int64_t down = 0;
    std::string last_error;
  };

  bool IsLost(const v1::Group& group, int reward) const;

  const v1::JobSpec& spec_;
  int64_t completions_ = 0;
  std::vector<Count> counts_;
  Count episodes_;  // One that fails has no score of any reward, which is not the rewards' fault.
};

}  // namespace cohort
