#pragma once

#include <ATen/core/Tensor.h>

#include "job/loss_options.h"

namespace cohort {

// One entry for each target of a micro-batch, in float64 unless noted. Under sft there are only
// `logprobs` and `weight`.
struct LossInput {
  at::Tensor logprobs;
  at::Tensor sampler;
  at::Tensor first_pass;  // The learner's log-probs before the batch's first update.
  at::Tensor reference;   // Undefined with beta 0.
  at::Tensor advantage;
  at::Tensor weight;   // Holds the step's divisor.
  at::Tensor sample;   // int64: an index into `lengths`.
  at::Tensor lengths;  // One entry for each sample.
  at::Tensor teacher;  // Undefined without one.
};

// For each token. A sum over them is the micro-batch's part of the step's metric.
struct TokenLoss {
  at::Tensor loss;
  at::Tensor gradient;  // Of the summed loss, by the token's log-prob.
  at::Tensor kl;
  at::Tensor clipped_low, clipped_high;  // 0 or 1
  at::Tensor gap;                        // Between the learner's log-prob and the sampler's.
  at::Tensor teacher_kl;
};

// The formulas are in docs/algorithm.md. Never waits for the device.
TokenLoss ComputeLoss(const LossOptions& options, LossInput input);

}  // namespace cohort
