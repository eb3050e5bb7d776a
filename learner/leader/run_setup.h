#pragma once

#include <memory>

#include "data/prompt_source.h"
#include "learner/cluster/cluster_job.h"
#include "learner/leader/reporter.h"
#include "learner/leader/resolve.h"
#include "learner/output/identity.h"
#include "learner/output/output_folder.h"

namespace cohort {

// All that a run needs before its weights load.
struct RunSetup {
  // Whether neither a step nor an evaluation is left.
  bool Finished() const { return state.step() == total_steps && !EvaluationDue(); }
  bool EvaluationDue() const;

  ResolvedJob job;
  std::unique_ptr<PromptSource> rows;
  std::unique_ptr<PromptSource> held_out_rows;  // Or null.
  std::unique_ptr<RewardServers> rewards;       // Of a finished run, only those that Python serves.
  v1::CheckpointState state;
  int total_steps = 0;
};

// Opens a job's inputs, and refuses it if it is not the run that `output` holds. Of a run that is
// not finished, the weights are left for the caller to compare, who loads them anyway.
absl::StatusOr<RunSetup> SetUpRun(ClusterJob& cluster, const v1::JobSpec& spec,
                                  const OutputFolder& output, const Reporter& reporter);

// Refuses the changes that neither the job allows nor an error asked for, and reports the others.
absl::Status JudgeChanges(const std::vector<Change>& changes, const v1::JobSpec& spec,
                          const OutputFolder& output, const Reporter& reporter);

// Starts the search for the best checkpoint again.
void ForgetBest(v1::CheckpointState& state);

// `what` is as in "chat template".
absl::Status OtherModelError(const v1::JobSpec& spec, absl::string_view what);

}  // namespace cohort
