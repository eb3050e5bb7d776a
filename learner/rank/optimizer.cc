#include "learner/rank/optimizer.h"

#include <ATen/ops/stack.h>

#include <cmath>

#include "kernels/scratch.h"

namespace cohort {
namespace {

// Temporaries are the size of a piece, not of the adapter.
std::vector<at::Tensor> PiecesOf(const at::Tensor& flat) {
  return flat.split(kernels::kOptimizerValues);
}

double NormOf(const at::Tensor& gradient) {
  std::vector<at::Tensor> norms = PiecesOf(gradient);
  for (at::Tensor& piece : norms) piece = piece.norm(2, at::kDouble);
  return (norms.size() == 1 ? norms[0] : at::stack(norms).norm()).item<double>();
}

}  // namespace

double AdamWStep(const v1::JobSpec& spec, double learning_rate, int64_t number,
                 const at::Tensor& gradient, const TrainingState& state) {
  // Ranks with other thread counts add in another order. In float64, and then rounded to float32,
  // the norm is the same on all of them, and so are their adapters.
  const double norm = static_cast<float>(NormOf(gradient));
  if (!std::isfinite(norm)) return norm;
  if (const double scale = spec.max_grad_norm() / (norm + 1e-6); scale > 0 && scale < 1) {
    gradient.mul_(scale);
  }
  const double beta1 = spec.adam_beta1();
  const double beta2 = spec.adam_beta2();
  const auto correction = [&](double beta) { return 1 - std::pow(beta, number); };
  if (spec.weight_decay() > 0) state.adapter.mul_(1 - learning_rate * spec.weight_decay());
  // Only ops that round once: a fused multiply-add may be used for some elements and not others.
  const auto means = PiecesOf(state.exp_avg), squares = PiecesOf(state.exp_avg_sq);
  const auto weights = PiecesOf(state.adapter), gradients = PiecesOf(gradient);
  for (size_t i = 0; i < weights.size(); ++i) {
    means[i].mul_(beta1).add_(gradients[i].mul(1 - beta1));
    squares[i].mul_(beta2).add_(gradients[i].square().mul_(1 - beta2));
    const at::Tensor spread =
        squares[i].sqrt().mul_(1 / std::sqrt(correction(beta2))).add_(spec.adam_epsilon());
    weights[i].sub_(means[i].div(spread).mul_(learning_rate / correction(beta1)));
  }
  return norm;
}

}  // namespace cohort
