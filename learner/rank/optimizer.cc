#include "learner/rank/optimizer.h"

#include <cmath>

namespace cohort {

double AdamWStep(const v1::JobSpec& spec, double learning_rate, int64_t number,
                 const at::Tensor& gradient, const TrainingState& state) {
  // Ranks with other thread counts add in another order. In float64, and then rounded to float32,
  // the norm is the same on all of them, and so are their adapters.
  const double norm = static_cast<float>(gradient.norm(2, at::kDouble).item<double>());
  if (!std::isfinite(norm)) return norm;
  if (const double scale = spec.max_grad_norm() / (norm + 1e-6); scale > 0 && scale < 1) {
    gradient.mul_(scale);
  }
  const double beta1 = spec.adam_beta1();
  const double beta2 = spec.adam_beta2();
  const auto correction = [&](double beta) { return 1 - std::pow(beta, number); };
  if (spec.weight_decay() > 0) state.adapter.mul_(1 - learning_rate * spec.weight_decay());
  // Only ops that round once: a fused multiply-add may be used for some elements and not others.
  state.exp_avg.mul_(beta1).add_(gradient.mul(1 - beta1));
  state.exp_avg_sq.mul_(beta2).add_(gradient.square().mul_(1 - beta2));
  const at::Tensor spread =
      state.exp_avg_sq.sqrt().mul_(1 / std::sqrt(correction(beta2))).add_(spec.adam_epsilon());
  state.adapter.sub_(state.exp_avg.div(spread).mul_(learning_rate / correction(beta1)));
  return norm;
}

}  // namespace cohort
