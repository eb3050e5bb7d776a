#pragma once

#include <cstdint>

#include "cohort/v1/job.pb.h"

namespace cohort {

// max_steps, or else the steps that cover num_train_epochs. `extra_rows` is CheckpointState's.
int TotalSteps(const v1::JobSpec& spec, int64_t rows, int64_t extra_rows = 0);

// The rate of the step that follows `steps_done`, as transformers' schedules give it.
double LearningRate(const v1::JobSpec& spec, int steps_done, int total_steps);

}  // namespace cohort
