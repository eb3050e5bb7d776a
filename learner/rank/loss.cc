#include "learner/rank/loss.h"

#include <ATen/ops/zeros_like.h>

namespace cohort {
namespace {

constexpr double kMaxLogRatio = 20;

// Each token gets the mean over its sample.
at::Tensor SampleMean(const at::Tensor& values, const LossInput& input) {
  const at::Tensor sums = at::zeros_like(input.lengths).index_add_(0, input.sample, values);
  return sums.div_(input.lengths).index_select(0, input.sample);
}

// A token's term is -advantage * value.
struct Objective {
  at::Tensor value;
  at::Tensor slope;  // By the ratio.
};

Objective Clipped(const v1::JobSpec& spec, const at::Tensor& ratio, const at::Tensor& advantage) {
  const at::Tensor capped = spec.has_delta() ? ratio.clamp_max(spec.delta()) : ratio;
  const at::Tensor clipped = ratio.clamp(1 - spec.epsilon(), 1 + spec.epsilon_high());
  const at::Tensor value = capped.where(capped.mul(advantage).le(clipped.mul(advantage)), clipped);
  return {value, value.eq(ratio).to(at::kDouble)};
}

Objective Soft(const v1::JobSpec& spec, const at::Tensor& ratio, const at::Tensor& advantage) {
  const at::Tensor temperature = at::zeros_like(ratio)
                                     .add_(spec.sapo_temperature_neg())
                                     .masked_fill_(advantage.gt(0), spec.sapo_temperature_pos());
  const at::Tensor gate = ratio.sub(1).mul_(temperature).sigmoid_();
  return {gate.mul(4).div_(temperature), gate.sub(gate.square()).mul_(4)};
}

}  // namespace

TokenLoss ComputeLoss(const v1::JobSpec& spec, const LossInput& input) {
  const bool learner_baseline = spec.ratio_baseline() == "learner";
  const bool by_sequence = spec.importance_sampling_level() == "sequence";
  at::Tensor log_ratio = input.logprobs.sub(learner_baseline ? input.first_pass : input.sampler);
  if (by_sequence) log_ratio = SampleMean(log_ratio, input);
  const at::Tensor ratio = log_ratio.clamp(-kMaxLogRatio, kMaxLogRatio).exp_();

  at::Tensor factor = input.advantage.mul(input.weight).neg_();
  if (learner_baseline) {
    const at::Tensor lag = input.first_pass.sub(input.sampler).clamp_(-kMaxLogRatio, kMaxLogRatio);
    factor.mul_(lag.exp().clamp_max_(spec.importance_cap()));
  }

  const at::Tensor none = at::zeros_like(ratio);
  TokenLoss result{.kl = none, .clipped_low = none, .clipped_high = none};
  const auto flag = [](const at::Tensor& a, const at::Tensor& b) {
    return a.logical_and(b).to(at::kDouble);
  };
  if (spec.loss_type() == "cispo") {
    result.gradient = ratio.clamp_max(spec.epsilon_high()).mul_(factor);
    result.loss = result.gradient.mul(input.logprobs);
    result.clipped_high = flag(ratio.gt(spec.epsilon_high()), input.advantage.gt(0));
  } else {
    const bool soft = spec.loss_type() == "sapo";
    const auto [value, slope] = (soft ? Soft : Clipped)(spec, ratio, input.advantage);
    result.loss = value.mul(factor);
    result.gradient = slope.mul(ratio).mul_(factor).mul_(log_ratio.abs().le(kMaxLogRatio));
    if (by_sequence) result.gradient = SampleMean(result.gradient, input);
    if (!soft) {
      result.clipped_low = flag(ratio.lt(1 - spec.epsilon()), input.advantage.lt(0));
      result.clipped_high = flag(ratio.gt(1 + spec.epsilon_high()), input.advantage.gt(0));
    }
  }

  if (spec.beta() > 0) {
    const at::Tensor unclamped = input.reference.sub(input.logprobs);
    const at::Tensor x = unclamped.clamp_max(kMaxLogRatio);
    result.kl = x.expm1().sub_(x);
    result.loss.add_(result.kl.mul(input.weight), spec.beta());
    result.gradient.sub_(x.expm1().mul_(input.weight).mul_(unclamped.le(kMaxLogRatio)),
                         spec.beta());
  }
  return result;
}

}  // namespace cohort
