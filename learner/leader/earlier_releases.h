#pragma once

#include "learner/leader/run_setup.h"

namespace cohort {

// Keeps a run that an earlier release began from changing in silence. Where this release would
// train on other rows or tokens, that is a change like any other. Where it may score or answer
// samples otherwise, it warns.
absl::Status JudgeEarlierRelease(const v1::CheckpointState& before, RunSetup& run,
                                 const OutputFolder& output, const Reporter& reporter);

}  // namespace cohort
