#pragma once

#include <cmath>
#include <map>
#include <string>

#include "learner/batch/episode_stats.h"
#include "learner/batch/rollout.h"

namespace cohort {

// Named metrics, as they are logged. NaN stands for one that has no value.
using Metrics = std::map<std::string, double>;

// Sums up groups' rewards and lengths, in memory that does not grow with their number.
class RolloutStats {
 public:
  // `version` is the policy's that staleness is counted from. `spec` must outlive the stats.
  RolloutStats(const v1::JobSpec& spec, int version)
      : spec_(spec), version_(version), totals_(spec) {}

  void Add(const v1::Group& group);

  Metrics ForStep() const;
  Metrics ForEvaluation() const;
  // Of any one completion. NaN if none has a reward.
  double highest_reward() const { return highest_; }

 private:
  Metrics Common() const;

  const v1::JobSpec& spec_;
  const int version_;
  Totals totals_;
  EpisodeStats episodes_;
  int64_t unscored_ = 0;
  Moments reward_, group_deviation_, flat_, length_, truncated_, staleness_;
  double highest_ = NAN;
  int longest_ = 0;
  int stalest_ = 0;
  int64_t tokens_ = 0;
  std::map<std::string, Moments> scores_;  // By reward.
  std::map<std::string, Moments> means_;   // By the metric's name.
  Metrics errors_;
  std::map<int, Moments> pass_at_;
};

// The chance that `k` of the samples, drawn without replacement, hold one that passed.
double PassAtK(int samples, int passed, int k);

}  // namespace cohort
