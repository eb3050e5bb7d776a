#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "learner/batch/totals.h"

namespace cohort {

// What `cohort score` prints: a line for each completion, and then the means.
class ScoreReport {
 public:
  // `job` must outlive the report.
  ScoreReport(const v1::JobSpec& job, bool json)
      : job_(job),
        json_(json),
        totals_(job),
        scores_(job.rewards_size()),
        failed_(job.rewards_size()) {}

  void Add(int64_t row, const std::vector<v1::RewardOutcome>& outcomes);
  // An error if any score failed.
  absl::Status Finish() const;

 private:
  // The sum's cell, and then one for each reward.
  void PrintRow(absl::string_view label, const std::vector<std::string>& cells) const;

  const v1::JobSpec& job_;
  const bool json_;
  Totals totals_;
  std::vector<Moments> scores_;  // These two are by reward.
  std::vector<int64_t> failed_;
  int64_t lines_ = 0;
  int64_t failures_ = 0;
  std::string last_error_;
};

}  // namespace cohort
