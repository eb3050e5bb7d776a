#pragma once

#include "learner/leader/prompt_loader.h"
#include "learner/leader/row_validator.h"
#include "learner/leader/run_setup.h"

namespace cohort {

// The rows that are left of a run, in its order.
class TrainingRows {
 public:
  // The arguments must outlive this.
  TrainingRows(const RunSetup& setup, const Reporter& reporter)
      : setup_(setup),
        reporter_(reporter),
        loader_(*setup.rows, setup.job.spec, *setup.rewards, reporter) {}

  // As PromptLoader::Measure. All rows are then validated, beside the run.
  absl::Status Measure(bool gpu, v1::RowSizes& sizes);
  absl::StatusOr<PromptLoader::Item> Next();
  // Fails once a row that is still to come is found to be bad.
  absl::Status Poll() { return validator_->Poll(); }
  absl::Status Finish() { return validator_->Finish(); }

 private:
  const RunSetup& setup_;
  const Reporter& reporter_;
  PromptLoader loader_;
  std::optional<RowValidator> validator_;
};

}  // namespace cohort
