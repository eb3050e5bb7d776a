#include "kernels/full_attention.h"

#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "kernels/backend.h"
#include "kernels/cpu/cpu_ops.h"

namespace cohort::kernels {

at::Tensor FullAttention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                         const Choices& choices) {
  const auto suits = [](const at::Tensor& x) { return !x.requires_grad() && x.stride(3) == 1; };
  if (q.is_cpu() && GetBackend() == Backend::kFused && q.size(3) % 2 == 0 && suits(q) && suits(k) &&
      suits(v))
    return CpuOps::WindowAttention(q, k, v);
  if (!q.is_cuda() || !TowerSuitsFlash(q.scalar_type() == at::kBFloat16, q.size(3)))
    return at::scaled_dot_product_attention(q, k, v);
  // Left to choose, ATen may take cuDNN, which builds a new plan for every new image size.
  if (choices.tower_flash) return std::get<0>(at::_scaled_dot_product_flash_attention(q, k, v));
  return std::get<0>(at::_scaled_dot_product_efficient_attention(
      q, k, v, /*attn_bias=*/{}, /*compute_log_sumexp=*/q.requires_grad()));
}

}  // namespace cohort::kernels
