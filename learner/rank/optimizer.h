#pragma once

#include <ATen/core/Tensor.h>

#include "cohort/v1/job.pb.h"

namespace cohort {

// What training changes: flat float32 buffers in the adapter's layout.
struct TrainingState {
  at::Tensor adapter;
  at::Tensor exp_avg, exp_avg_sq;

  TrainingState Clone() const { return {adapter.clone(), exp_avg.clone(), exp_avg_sq.clone()}; }
};

// Clips `gradient` in place and takes AdamW step `number`, from 1. Returns the norm before
// clipping. If that is not finite, nothing has changed.
double AdamWStep(const v1::JobSpec& spec, double learning_rate, int64_t number,
                 const at::Tensor& gradient, const TrainingState& state);

}  // namespace cohort
