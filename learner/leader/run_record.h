#pragma once

#include "learner/batch/reward_failures.h"
#include "learner/batch/step_window.h"
#include "learner/batch/warnings.h"
#include "learner/leader/evaluator.h"
#include "learner/leader/learners.h"
#include "learner/leader/run_setup.h"

namespace cohort {

// What a run leaves in its output folder, and tells its user: logs, checkpoints and the adapter.
class RunRecord {
 public:
  // The arguments must outlive this.
  RunRecord(RunSetup& setup, OutputFolder& output, Learners& learners, const Reporter& reporter)
      : state_(setup.state),
        spec_(setup.job.spec),
        total_steps_(setup.total_steps),
        output_(output),
        learners_(learners),
        reporter_(reporter),
        warnings_(spec_) {}

  // These two are for the state's current step.
  absl::Status AddStep(const StepWindow::Step& groups, StepResult result);
  absl::Status AddEvaluation(Evaluation evaluation);
  absl::Status SaveIfDue();

  // Writes the adapter of a run that has ended.
  absl::Status Publish();
  // Saves what can be saved of a run that has not.
  void NoteFailure(const absl::Status& status);

 private:
  absl::Status AddGroups(const StepWindow::Step& groups, const StepResult& result,
                         RolloutStats& stats, RewardFailures& failures);
  absl::Status Save(bool prune);

  v1::CheckpointState& state_;
  const v1::JobSpec& spec_;
  const int total_steps_;
  OutputFolder& output_;
  Learners& learners_;
  const Reporter& reporter_;
  Warnings warnings_;
  std::optional<double> held_out_score_;  // Of the current step. Higher is better.
  bool logs_behind_ = false;              // If so, a checkpoint could not be resumed.
  bool unsaved_ = false;
};

}  // namespace cohort
