#pragma once

#include <deque>
#include <optional>
#include <string>

#include "cohort/v1/event.pb.h"

namespace cohort {

// Shows a job's events, a line each, so that the history stays readable and other processes may
// write to the same terminal or log. Not thread-safe.
class ProgressPrinter {
 public:
  // `prefix` starts each line that is printed.
  explicit ProgressPrinter(std::string prefix = "") : prefix_(std::move(prefix)) {}

  // Warnings go to the log, and so does everything with --log-json. The rest goes to standard
  // output, with evaluations in bold on a terminal.
  void Print(const v1::JobEvent& event);

  // The line for an event. Empty for an example, whose text is no business of a log.
  std::string Describe(const v1::JobEvent& event);

 private:
  std::string DescribeStep(const v1::Measures& step);
  std::string DescribeEvaluation(const v1::Measures& evaluation);

  std::string prefix_;
  std::deque<double> recent_step_seconds_;
  std::optional<double> starting_reward_;
};

// 42 gives "42s", 192 gives "3m12s" and 7,500 gives "2h05m".
std::string ShortDuration(double seconds);

}  // namespace cohort
