#pragma once

#include <deque>
#include <set>
#include <string>
#include <vector>

#include "cohort/v1/checkpoint.pb.h"
#include "learner/batch/metrics.h"

namespace cohort {

// Watches a run's metrics for signs that it is not learning. Each warning is given once, and again
// only after its cause has gone away in between.
class Warnings {
 public:
  // `spec` must outlive this.
  explicit Warnings(const v1::JobSpec& spec) : spec_(spec) {}

  // `trend` tells a task that is being learned, where entropy falls and groups end up flat.
  std::vector<std::string> AfterStep(const Metrics& step, const v1::Trend& trend = {});

 private:
  // Over the recent steps from `begin` on, and at most `count` of them.
  double RecentMean(const std::string& name, size_t begin = 0, size_t count = SIZE_MAX) const;

  const v1::JobSpec& spec_;
  std::deque<Metrics> recent_;
  Metrics first_;  // What the run began with.
  std::set<std::string> raised_;
};

}  // namespace cohort
