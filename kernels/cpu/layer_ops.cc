#include <algorithm>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/rows.h"
#include "kernels/draws.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace {

// A float32 tensor as rows of its last dimension. Those of a matrix may lie apart.
class Rows {
 public:
  explicit Rows(const at::Tensor& tensor)
      : data_(Data(tensor)),
        stride_(!tensor.defined()   ? 0
                : tensor.dim() == 2 ? tensor.stride(0)
                                    : tensor.size(-1)) {}
  float* operator[](int64_t row) const { return data_ + row * stride_; }
  explicit operator bool() const { return data_ != nullptr; }

 private:
  float* data_;
  int64_t stride_;
};

cpu::RowNorm RowNormOf(const Norm& norm) { return {Data(norm.weight), norm.epsilon, norm.offset}; }

}  // namespace

NormOutput CpuOps::AddRmsNorm(const at::Tensor& x, const at::Tensor& residual, const Norm& norm,
                              Margins margins) const {
  if (!IsFloat32(x)) return Ops::AddRmsNorm(x, residual, norm, margins);
  NormOutput result = {.normed = EmptyRows(x, x.size(0), x.size(1), margins),
                       .sum = residual.defined() ? EmptyLike(x) : x};
  const Rows input(x), added(residual), sum(result.sum), normed(result.normed);
  const cpu::RowNorm row_norm = RowNormOf(norm);
  const int width = x.size(1);
  cpu::ParallelFor(x.size(0), width, [&](int64_t t) {
    if (added) cpu::Add(input[t], added[t], width, sum[t]);
    cpu::Normalize(sum[t], row_norm, width, normed[t]);
  });
  return result;
}

at::Tensor CpuOps::AddRmsNormBackward(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                                      const at::Tensor& sum, const Norm& norm,
                                      Margins margins) const {
  if (!IsFloat32(sum)) return Ops::AddRmsNormBackward(grad_normed, grad_sum, sum, norm, margins);
  at::Tensor result = EmptyRows(sum, sum.size(0), sum.size(1), margins);
  const Rows grad(grad_normed), added(grad_sum), input(sum), out(result);
  const cpu::RowNorm row_norm = RowNormOf(norm);
  const int width = sum.size(1);
  cpu::ParallelFor(sum.size(0), width, [&](int64_t t) {
    cpu::NormalizeBackward(grad[t], input[t], row_norm, width, out[t]);
    if (added) cpu::Add(out[t], added[t], width, out[t]);
  });
  return result;
}

Qkv CpuOps::SplitAndRotate(const at::Tensor& joined, const HeadLayout& layout, const Rotary& rotary,
                           const KvPages* cache, const at::Tensor& slots) const {
  if (!IsFloat32(joined)) return Ops::SplitAndRotate(joined, layout, rotary, cache, slots);
  const int64_t tokens = joined.size(0);
  const int heads = layout.heads, kv_heads = layout.kv_heads, dim = layout.head_dim;
  Qkv result = {joined.new_empty({tokens, heads, dim}), joined.new_empty({tokens, kv_heads, dim}),
                joined.new_empty({tokens, kv_heads, dim})};
  const Rows input(joined), cos(rotary.cos), sin(rotary.sin), q(result.q), k(result.k), v(result.v);
  const cpu::RowNorm q_norm = RowNormOf(layout.q_norm), k_norm = RowNormOf(layout.k_norm);
  cpu::ParallelFor(tokens, joined.size(1), [&](int64_t t) {
    const float* head = input[t];
    for (int h = 0; h < heads + kv_heads; ++h, head += dim) {
      const cpu::RowNorm& norm = h < heads ? q_norm : k_norm;
      float* const out = h < heads ? q[t * heads + h] : k[t * kv_heads + h - heads];
      if (norm.weight != nullptr) cpu::Normalize(head, norm, dim, out);
      cpu::Rotate(norm.weight != nullptr ? out : head, cos[t], sin[t], 1, dim / 2, out);
    }
    std::copy_n(head, kv_heads * dim, v[t * kv_heads]);
  });
  if (cache == nullptr) return result;

  const Rows keys(cache->keys), values(cache->values);
  const int64_t slot_count = cache->keys.size(0) * kPageTokens;
  for (int64_t t = 0; t < tokens; ++t) {
    const int64_t slot = Data<int64_t>(slots)[t];
    TORCH_CHECK(slot >= 0 && slot < slot_count, "Slot ", slot, " is outside the cache");
    for (int h = 0; h < kv_heads; ++h) {
      const int64_t row = (slot / kPageTokens * kv_heads + h) * kPageTokens + slot % kPageTokens;
      std::copy_n(k[t * kv_heads + h], dim, keys[row]);
      std::copy_n(v[t * kv_heads + h], dim, values[row]);
    }
  }
  return result;
}

at::Tensor CpuOps::SplitAndRotateBackward(const Qkv& grad, const at::Tensor& joined,
                                          const HeadLayout& layout, const Rotary& rotary,
                                          Margins margins) const {
  if (!IsFloat32(grad.q)) return Ops::SplitAndRotateBackward(grad, joined, layout, rotary, margins);
  const int heads = layout.heads, kv_heads = layout.kv_heads, dim = layout.head_dim;
  at::Tensor result =
      EmptyRows(grad.q, grad.q.size(0), int64_t{heads + 2 * kv_heads} * dim, margins);
  const Rows input(joined), cos(rotary.cos), sin(rotary.sin), q(grad.q), k(grad.k), v(grad.v);
  const Rows out(result);
  const cpu::RowNorm q_norm = RowNormOf(layout.q_norm), k_norm = RowNormOf(layout.k_norm);
  cpu::ParallelFor(result.size(0), result.size(1), [&](int64_t t) {
    float* head = out[t];
    for (int h = 0; h < heads + kv_heads; ++h, head += dim) {
      const cpu::RowNorm& norm = h < heads ? q_norm : k_norm;
      const float* const upstream = h < heads ? q[t * heads + h] : k[t * kv_heads + h - heads];
      cpu::Rotate(upstream, cos[t], sin[t], -1, dim / 2, head);
      if (norm.weight != nullptr) cpu::NormalizeBackward(head, input[t] + h * dim, norm, dim, head);
    }
    std::copy_n(v[t * kv_heads], kv_heads * dim, head);
  });
  return result;
}

at::Tensor CpuOps::GatedActivation(const at::Tensor& gate_up, Activation activation,
                                   Margins margins) const {
  if (!IsFloat32(gate_up)) return Ops::GatedActivation(gate_up, activation, margins);
  const int width = gate_up.size(1) / 2;
  at::Tensor result = EmptyRows(gate_up, gate_up.size(0), width, margins);
  const Rows input(gate_up), out(result);
  cpu::ParallelFor(gate_up.size(0), gate_up.size(1), [&](int64_t t) {
    cpu::Gate(input[t], activation == Activation::kGeluTanh, width, out[t]);
  });
  return result;
}

at::Tensor CpuOps::GatedActivationBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                           Activation activation, Margins margins) const {
  if (!IsFloat32(grad)) return Ops::GatedActivationBackward(grad, gate_up, activation, margins);
  at::Tensor result = EmptyRows(gate_up, gate_up.size(0), gate_up.size(1), margins);
  const Rows upstream(grad), input(gate_up), out(result);
  const int width = grad.size(1);
  cpu::ParallelFor(gate_up.size(0), gate_up.size(1), [&](int64_t t) {
    cpu::GateBackward(upstream[t], input[t], activation == Activation::kGeluTanh, width, out[t]);
  });
  return result;
}

at::Tensor CpuOps::Dropout(const at::Tensor& x, const at::Tensor& keys, uint64_t salt,
                           float probability) const {
  if (!IsFloat32(x)) return Ops::Dropout(x, keys, salt, probability);
  at::Tensor result = EmptyLike(x);
  const Rows input(x), out(result);
  const uint64_t* const row_keys = Data<uint64_t>(keys);
  const uint32_t threshold = DropoutThreshold(probability);
  const int width = x.size(1);
  cpu::ParallelFor(x.size(0), width, [&](int64_t t) {
    cpu::Drop(input[t], Derive(row_keys[t], salt), threshold, 1 / (1 - probability), width, out[t]);
  });
  return result;
}

}  // namespace cohort::kernels
