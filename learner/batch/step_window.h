#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "learner/batch/rollout.h"

namespace cohort {

// The groups that are out, in serial order. A step takes the oldest and waits for the late ones, so
// what it trains on does not depend on the order of arrival.
class StepWindow {
 public:
  struct Step {
    std::vector<Rollout> rollouts;
    std::vector<Rollout> replaced;  // Flat groups that dynamic sampling passed over.
    int64_t next_serial = 0;
  };

  // `spec` must outlive the window.
  StepWindow(const v1::JobSpec& spec, int steps_left) : spec_(spec), steps_left_(steps_left) {}

  // How many more prompts may go out under the current policy version. Those beyond the next step
  // are also bounded in number and in bytes.
  int Room() const;
  // How many steps come before that of the next prompt to go out.
  int StepsAhead() const { return (size() - replaced_) / spec_.prompts_per_step(); }
  // Assignments' ids must increase.
  void Push(int64_t serial, std::shared_ptr<const v1::Assignment> assignment);
  void Deliver(v1::Group group);
  // The ids of the groups that the next step has come to wait for since the last call.
  std::vector<uint64_t> TakeDue();

  // The next step, once its groups are all here. Without one, there may be more Room, and `again`
  // may have gained assignments to hand out once more, for a reward that failed.
  absl::StatusOr<std::optional<Step>> TakeStep(
      std::vector<std::shared_ptr<const v1::Assignment>>& again);

  int size() const { return static_cast<int>(rollouts_.size()); }
  int arrived() const { return arrived_; }

 private:
  const v1::JobSpec& spec_;
  int steps_left_;
  std::deque<Rollout> rollouts_;
  int64_t bytes_ = 0;
  int arrived_ = 0;
  int replaced_ = 0;  // In the next step, so far.
  int failed_rounds_ = 0;
  int due_ = 0;  // So many of the oldest have been named as due.
};

}  // namespace cohort
