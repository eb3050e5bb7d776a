#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cohort/v1/rollout.pb.h"
#include "learner/batch/advantages.h"

// The one rule for a missing score, in training, evaluation and `cohort score`:
//   It does not apply.         The completion keeps its other rewards. With none, it is unscored.
//   The completion broke it.   The completion counts as the worst, so failing never pays.
//   The reward is down.        Training leaves the group unscored. A mean counts it as the worst.
// A reward of weight 0 has no part in any of this.
namespace cohort {

// The weighted sums of some completions' scores, in memory that does not grow with their number.
class Totals {
 public:
  // `spec` must outlive this.
  explicit Totals(const v1::JobSpec& spec);

  // Returns the group's sums. Those with a failed score are missing.
  Rewards Add(const v1::Group& group);

  // What a failed score of this reward is taken for: the worst of 0, 1 and the scores that it gave.
  double WorstScore(int reward) const { return worst_scores_[reward]; }
  // What each completion with a failed score counts as: the lowest sum, with those in place.
  double Worst() const;
  // NaN if no completion counts.
  double Mean() const;

 private:
  const v1::JobSpec& spec_;
  std::vector<double> worst_scores_;
  // The lowest sum of the scores at hand, by which rewards failed.
  std::map<std::vector<bool>, double> lowest_;
  Moments whole_;
  int64_t failed_ = 0;
};

bool HasFailedScore(const v1::JobSpec& spec, const v1::Group& group, int sample);
bool AnyRewardDown(const v1::JobSpec& spec, const v1::Group& group);

// What a group's completions count as in training.
Rewards TotalRewards(const v1::JobSpec& spec, const v1::Group& group);

}  // namespace cohort
