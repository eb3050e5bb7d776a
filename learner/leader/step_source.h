#pragma once

#include <memory>

#include "learner/batch/step_window.h"
#include "learner/leader/samplers.h"
#include "learner/leader/training_rows.h"

namespace cohort {

// Turns a run's rows into what each step trains on: scored groups, or under sft the rows
// themselves.
class StepSource {
 public:
  // The arguments must outlive the result.
  static std::unique_ptr<StepSource> For(ClusterJob& cluster, const RunSetup& setup,
                                         TrainingRows& rows, Samplers& samplers,
                                         const Reporter& reporter);
  virtual ~StepSource() = default;

  virtual absl::StatusOr<StepWindow::Step> AwaitStep() = 0;
  // Has later samples drawn from this adapter.
  virtual absl::Status SetAdapter(AdapterVersion) { return absl::OkStatus(); }
  // Hands out the prompts that the current policy version allows.
  virtual absl::Status Release() { return absl::OkStatus(); }
  // Takes a group that someone else has collected.
  virtual void Deliver(v1::Group) {}
};

}  // namespace cohort
