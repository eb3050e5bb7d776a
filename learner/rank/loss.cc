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

// Each token's probability against its baseline, and what its term is multiplied by.
struct Terms {
  const LossOptions& options;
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
  const LossOptions& options = terms.options;
  const at::Tensor& ratio = terms.ratio;
  const at::Tensor& advantage = terms.input.advantage;
  const at::Tensor capped = options.delta ? ratio.clamp_max(*options.delta) : ratio;
  const at::Tensor clipped = ratio.clamp(1 - options.epsilon, 1 + options.epsilon_high);
  const at::Tensor value = capped.where(capped.mul(advantage).le(clipped.mul(advantage)), clipped);
  SetValue(terms, value, value.eq(ratio).to(at::kDouble), out);
  out.clipped_low = Both(ratio.lt(1 - options.epsilon), advantage.lt(0));
  out.clipped_high = Both(ratio.gt(1 + options.epsilon_high), advantage.gt(0));
}

void SoftGate(const Terms& terms, TokenLoss& out) {
  const at::Tensor temperature =
      at::zeros_like(terms.ratio)
          .add_(terms.options.sapo_temperature_neg)
          .masked_fill_(terms.input.advantage.gt(0), terms.options.sapo_temperature_pos);
  const at::Tensor gate = terms.ratio.sub(1).mul_(temperature).sigmoid_();
  SetValue(terms, gate.mul(4).div_(temperature), gate.sub(gate.square()).mul_(4), out);
}

void CappedWeight(const Terms& terms, TokenLoss& out) {
  const double cap = terms.options.epsilon_high;
  out.gradient = terms.ratio.clamp_max(cap).mul_(terms.factor);
  out.loss = out.gradient.mul(terms.input.logprobs);
  out.clipped_high = Both(terms.ratio.gt(cap), terms.input.advantage.gt(0));
}

// By LossType::Bound.
constexpr void (*kBounds[])(const Terms&, TokenLoss&) = {ClippedRatio, SoftGate, CappedWeight};

void AddKlPenalty(const LossOptions& options, const LossInput& input, const at::Tensor& log_ratio,
                  TokenLoss& result) {
  const at::Tensor unclamped = input.reference.sub(input.logprobs);
  const at::Tensor x = unclamped.clamp_max(kMaxLogRatio);
  result.kl = x.expm1().sub_(x);
  const at::Tensor slope = x.expm1().neg_().mul_(unclamped.le(kMaxLogRatio));
  if (options.weighs_kl) {
    const at::Tensor ratio = log_ratio.clamp(-kMaxLogRatio, kMaxLogRatio).exp_();
    slope.addcmul_(result.kl, log_ratio.abs().le(kMaxLogRatio)).mul_(ratio);
    result.kl.mul_(ratio);
  }
  result.loss.add_(result.kl.mul(input.weight), options.beta);
  result.gradient.add_(slope.mul_(input.weight), options.beta);
}

void AddPolicyLoss(const LossOptions& options, const LossInput& input, TokenLoss& result) {
  const bool learner_baseline = options.baseline == RatioBaseline::kLearner;
  Terms terms{options, input, options.level == RatioLevel::kSequence};
  const at::Tensor by_token =
      input.logprobs.sub(learner_baseline ? input.first_pass : input.sampler);
  terms.log_ratio = terms.by_sequence ? SampleMean(by_token, input) : by_token;
  terms.ratio = terms.log_ratio.clamp(-kMaxLogRatio, kMaxLogRatio).exp_();
  terms.factor = input.advantage.mul(input.weight).neg_();
  if (learner_baseline) {
    const at::Tensor lag = input.first_pass.sub(input.sampler).clamp_(-kMaxLogRatio, kMaxLogRatio);
    terms.factor.mul_(lag.exp().clamp_max_(options.importance_cap));
  }

  kBounds[options.bound](terms, result);
  if (options.beta > 0) AddKlPenalty(options, input, by_token, result);
}

}  // namespace

TokenLoss ComputeLoss(const LossOptions& options, LossInput input) {
  const at::Tensor none = at::zeros_like(input.logprobs);
  TokenLoss result{
      .kl = none, .clipped_low = none, .clipped_high = none, .gap = none, .teacher_kl = none};
  if (options.supervised) {
    result.gradient = input.weight.neg();
    result.loss = result.gradient.mul(input.logprobs);
    return result;
  }
  result.gap = input.logprobs.sub(input.sampler).abs_();
  if (options.first_pass_is_sampler) input.sampler = input.first_pass;
  if (input.teacher.defined()) {
    result.teacher_kl = input.first_pass.sub(input.teacher);
    input.advantage = input.advantage.sub(result.teacher_kl, options.teacher_coefficient);
  }
  AddPolicyLoss(options, input, result);
  return result;
}

}  // namespace cohort
