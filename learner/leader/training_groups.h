#pragma once

#include "learner/batch/step_window.h"
#include "learner/leader/prompt_loader.h"
#include "learner/leader/row_validator.h"
#include "learner/leader/run_setup.h"
#include "learner/leader/samplers.h"

namespace cohort {

// Turns a run's rows into each step's scored groups.
class TrainingGroups {
 public:
  // The arguments must outlive this.
  TrainingGroups(Cluster& cluster, const RunSetup& setup, Samplers& samplers,
                 const Reporter& reporter);

  // As PromptLoader::Measure. All rows are then validated, beside the run.
  absl::Status Measure(bool gpu, v1::RowSizes& sizes);
  // Hands out the prompts that the current policy version allows.
  absl::Status Release();
  absl::StatusOr<StepWindow::Step> AwaitStep();
  // Takes a group that someone else has collected.
  void Deliver(v1::Group group) { window_.Deliver(std::move(group)); }
  absl::Status Finish() { return validator_->Finish(); }

 private:
  Cluster& cluster_;
  const RunSetup& setup_;
  const v1::JobSpec& spec_;
  Samplers& samplers_;
  const Reporter& reporter_;
  PromptLoader loader_;
  std::optional<RowValidator> validator_;
  StepWindow window_;
};

}  // namespace cohort
