#pragma once

#include <span>
#include <string>

#include "cohort/v1/event.pb.h"
#include "learner/batch/metrics.h"
#include "runtime/base/job_control.h"

namespace cohort {

// A job's side of its JobControl.
class Reporter {
 public:
  explicit Reporter(const JobControl& control) : control_(control) {}

  const JobControl& control() const { return control_; }
  // kCancelled once the job is asked to stop.
  absl::Status CheckStop() const;

  void Phase(const std::string& text) const;
  void Warn(const std::string& text) const;
  void Step(int step, int total_steps, const Metrics& metrics) const;
  void Evaluation(int step, int total_steps, const Metrics& metrics) const;
  void Example(int step, const Rollout& rollout, std::span<const double> advantages) const;
  void WorstHeldOut(v1::Examples examples) const;
  void Checkpoint(int step) const;
  void ResumedFrom(int step) const;

 private:
  template <typename Fill>
  void Report(const Fill& fill) const;

  const JobControl& control_;
};

// A group as the page shows it. Without advantages, they are 0.
v1::Example ToExample(int step, const Rollout& rollout, std::span<const double> advantages);

}  // namespace cohort
