#pragma once

#include <cmath>

#include "kernels/draws.h"
#include "kernels/reference/random.h"

// The steps from logits to a draw, in plain ATen.
namespace cohort::kernels::reference {

inline at::Tensor Capped(const at::Tensor& logits, float softcap) {
  return softcap > 0 ? logits.div(softcap).tanh_().mul_(softcap) : logits;
}

template <typename Temperature>
at::Tensor Scores(const at::Tensor& capped, const Temperature& temperature,
                  const at::Tensor& banned) {
  const at::Tensor scores = capped.div(temperature);
  return banned.defined() ? scores.masked_fill_(banned, -INFINITY) : scores;
}

inline at::Tensor GumbelNoise(const at::Tensor& keys, uint64_t use, const at::Tensor& counters) {
  const at::Tensor draws = Derive(Derive(keys, use).unsqueeze(1), counters);
  const at::Tensor bits = ShiftRight(draws, 64 - kUniformBits).bitwise_or(1);
  const at::Tensor uniform = bits.to(at::kFloat).mul(kUniformStep).clamp_max(kLargestUniform);
  return uniform.neg().log1p().neg().log().neg();
}

}  // namespace cohort::kernels::reference
