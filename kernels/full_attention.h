#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/choices.h"

namespace cohort::kernels {

// For a vision tower: every query sees every key of its window. All are [windows, heads, patches,
// head_dim], and autograd gives the backward pass.
at::Tensor FullAttention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                         const Choices& choices = GetChoices());

// Whether a GPU has flash attention for such heads.
constexpr bool TowerSuitsFlash(bool bfloat16, int64_t head_dim) {
  return bfloat16 && head_dim % 8 == 0;
}

}  // namespace cohort::kernels
