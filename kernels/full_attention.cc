#include "kernels/full_attention.h"

#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/scaled_dot_product_attention.h>

namespace cohort::kernels {

at::Tensor FullAttention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                         const Choices& choices) {
  if (!q.is_cuda() || !TowerSuitsFlash(q.scalar_type() == at::kBFloat16, q.size(3)))
    return at::scaled_dot_product_attention(q, k, v);
  // Left to choose, ATen may take cuDNN, which builds a new plan for every new image size.
  if (choices.tower_flash) return std::get<0>(at::_scaled_dot_product_flash_attention(q, k, v));
  return std::get<0>(at::_scaled_dot_product_efficient_attention(
      q, k, v, /*attn_bias=*/{}, /*compute_log_sumexp=*/q.requires_grad()));
}

}  // namespace cohort::kernels
