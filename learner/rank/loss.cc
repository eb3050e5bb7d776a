#include "learner/rank/loss.h"

#include <ATen/ops/zeros_like.h>

#include "job/loss_types.h"
#include "job/methods.h"
#include "rewards/spec/episode_spec.h"

namespace cohort {
namespace {

constexpr double kMaxLogRatio = 20;

// Each token gets the mean over its sample.
at::Tensor SampleMean(const at::Tensor& values, const LossInput& input) {
  const at::Tensor sums = at::zeros_like(input.lengths).index_add_(0, input.sample, values);
  return sums.div_(input.lengths).index_select(0, input.sample);
}

// Each token's probability against its baseline, and what its term is multiplied by.
struct Terms {
  const v1::JobSpec& spec;
  const LossInput& input;
  bool by_sequence;
  at::Tensor log_ratio, ratio, factor;
};

at::Tensor Both(const at::Tensor& a, const at::Tensor& b) {
  return a.logical_and(b).to(at::kDouble);
}

// For a bound whose term is factor * value. `slope` is the value's, by the ratio.
void SetValue(const Terms& terms, const at::Tensor& value, const at::Tensor& slope,
              TokenLoss& out) {
  out.loss = value.mul(terms.factor);
  out.gradient =
      slope.mul(terms.ratio).mul_(terms.factor).mul_(terms.log_ratio.abs().le(kMaxLogRatio));
  if (terms.by_sequence) out.gradient = SampleMean(out.gradient, terms.input);
}

void ClippedRatio(const Terms& terms, TokenLoss& out) {
  const v1::JobSpec& spec = terms.spec;
  const at::Tensor& ratio = terms.ratio;
  const at::Tensor& advantage = terms.input.advantage;
  const at::Tensor capped = spec.has_delta() ? ratio.clamp_max(spec.delta()) : ratio;
  const at::Tensor clipped = ratio.clamp(1 - spec.epsilon(), 1 + spec.epsilon_high());
  const at::Tensor value = capped.where(capped.mul(advantage).le(clipped.mul(advantage)), clipped);
  SetValue(terms, value, value.eq(ratio).to(at::kDouble), out);
  out.clipped_low = Both(ratio.lt(1 - spec.epsilon()), advantage.lt(0));
  out.clipped_high = Both(ratio.gt(1 + spec.epsilon_high()), advantage.gt(0));
}

void SoftGate(const Terms& terms, TokenLoss& out) {
  const at::Tensor temperature =
      at::zeros_like(terms.ratio)
          .add_(terms.spec.sapo_temperature_neg())
          .masked_fill_(terms.input.advantage.gt(0), terms.spec.sapo_temperature_pos());
  const at::Tensor gate = terms.ratio.sub(1).mul_(temperature).sigmoid_();
  SetValue(terms, gate.mul(4).div_(temperature), gate.sub(gate.square()).mul_(4), out);
}

void CappedWeight(const Terms& terms, TokenLoss& out) {
  const double cap = terms.spec.epsilon_high();
  out.gradient = terms.ratio.clamp_max(cap).mul_(terms.factor);
  out.loss = out.gradient.mul(terms.input.logprobs);
  out.clipped_high = Both(terms.ratio.gt(cap), terms.input.advantage.gt(0));
}

// By LossType::Bound.
constexpr void (*kBounds[])(const Terms&, TokenLoss&) = {ClippedRatio, SoftGate, CappedWeight};

void AddPolicyLoss(const v1::JobSpec& spec, const LossInput& input, TokenLoss& result) {
  const bool learner_baseline = spec.ratio_baseline() == "learner";
  Terms terms{spec, input, spec.importance_sampling_level() == "sequence"};
  terms.log_ratio = input.logprobs.sub(learner_baseline ? input.first_pass : input.sampler);
  if (terms.by_sequence) terms.log_ratio = SampleMean(terms.log_ratio, input);
  terms.ratio = terms.log_ratio.clamp(-kMaxLogRatio, kMaxLogRatio).exp_();
  terms.factor = input.advantage.mul(input.weight).neg_();
  if (learner_baseline) {
    const at::Tensor lag = input.first_pass.sub(input.sampler).clamp_(-kMaxLogRatio, kMaxLogRatio);
    terms.factor.mul_(lag.exp().clamp_max_(spec.importance_cap()));
  }

  kBounds[FindLossType(spec.loss_type())->bound](terms, result);
  if (spec.beta() > 0) {
    const at::Tensor unclamped = input.reference.sub(input.logprobs);
    const at::Tensor x = unclamped.clamp_max(kMaxLogRatio);
    result.kl = x.expm1().sub_(x);
    result.loss.add_(result.kl.mul(input.weight), spec.beta());
    result.gradient.sub_(x.expm1().mul_(input.weight).mul_(unclamped.le(kMaxLogRatio)),
                         spec.beta());
  }
}

}  // namespace

TokenLoss ComputeLoss(const v1::JobSpec& spec, LossInput input) {
  const at::Tensor none = at::zeros_like(input.logprobs);
  TokenLoss result{
      .kl = none, .clipped_low = none, .clipped_high = none, .gap = none, .teacher_kl = none};
  if (!MethodOf(spec).samples) {
    result.gradient = input.weight.neg();
    result.loss = result.gradient.mul(input.logprobs);
    return result;
  }
  result.gap = input.logprobs.sub(input.sampler).abs_();
  // Which episodes decode together depends on their tools' timing, and so does the rounding of the
  // sampler's log-probs. On-policy in float32 that is all that sets them apart from the learner's.
  if (HasEpisodes(spec) && spec.max_staleness() == 0 && spec.dtype() == "float32")
    input.sampler = input.first_pass;
  if (input.teacher.defined()) {
    result.teacher_kl = input.first_pass.sub(input.teacher);
    input.advantage = input.advantage.sub(result.teacher_kl, spec.teacher().coefficient());
  }
  AddPolicyLoss(spec, input, result);
  return result;
}

}  // namespace cohort
