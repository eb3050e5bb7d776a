#pragma once

#include <deque>
#include <set>
#include <string>
#include <vector>

#include "learner/plan/measures.h"

namespace cohort {

// Watches a run's figures for signs that it is not learning. Each warning is given once, and again
// only after its cause has gone away in between.
class Warnings {
 public:
  // `spec` must outlive this.
  explicit Warnings(const v1::JobSpec& spec) : spec_(spec) {}

  std::vector<std::string> AfterStep(const Figures& step);

 private:
  double RecentMean(const std::string& name) const;

  const v1::JobSpec& spec_;
  std::deque<Figures> recent_;
  Figures first_;  // What the run began with.
  std::set<std::string> raised_;
};

}  // namespace cohort
