#include <vector>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/tensor_rows.h"
#include "kernels/draws.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace {

using cpu::Loops;
using cpu::Row;
using cpu::Rows;
using cpu::RowsIn;

cpu::RowLoops::Norm RowNormOf(const Norm& norm) {
  return {cpu::RowOf(norm.weight), norm.epsilon, norm.offset};
}

// A head stays in float32 between its norm and its rotation.
float* HeadScratch(int dim) {
  thread_local std::vector<float> head;
  head.resize(dim);
  return head.data();
}

}  // namespace

NormOutput CpuOps::AddRmsNorm(const at::Tensor& x, const at::Tensor& residual, const Norm& norm,
                              Margins margins) const {
  NormOutput result = {.normed = EmptyRows(x, x.size(0), x.size(1), margins),
                       .sum = residual.defined() ? EmptyLike(x) : x};
  const Rows input = RowsIn(x), added = RowsIn(residual), sum = RowsIn(result.sum);
  const Rows normed = RowsIn(result.normed);
  const auto row_norm = RowNormOf(norm);
  const int width = x.size(1);
  cpu::ParallelFor(x.size(0), width, [&](int64_t t) {
    if (added.first) Loops().Add(input[t], added[t], width, sum[t]);
    Loops().Normalize(sum[t], row_norm, width, normed[t]);
  });
  return result;
}

at::Tensor CpuOps::AddRmsNormBackward(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                                      const at::Tensor& sum, const Norm& norm,
                                      Margins margins) const {
  at::Tensor result = EmptyRows(sum, sum.size(0), sum.size(1), margins);
  const Rows grad = RowsIn(grad_normed), added = RowsIn(grad_sum), input = RowsIn(sum);
  const Rows out = RowsIn(result);
  const auto row_norm = RowNormOf(norm);
  const int width = sum.size(1);
  cpu::ParallelFor(sum.size(0), width, [&](int64_t t) {
    Loops().NormalizeBackward(grad[t], input[t], row_norm, added[t], width, out[t]);
  });
  return result;
}

Qkv CpuOps::SplitAndRotate(const at::Tensor& joined, const HeadLayout& layout, const Rotary& rotary,
                           const KvPages* cache, const at::Tensor& slots) const {
  const int64_t tokens = joined.size(0);
  const int heads = layout.heads, kv_heads = layout.kv_heads, dim = layout.head_dim;
  Qkv result = {Empty(joined, {tokens, heads, dim}), Empty(joined, {tokens, kv_heads, dim}),
                Empty(joined, {tokens, kv_heads, dim})};
  const Rows input = RowsIn(joined), cos = RowsIn(rotary.cos), sin = RowsIn(rotary.sin);
  const Rows q = RowsIn(result.q), k = RowsIn(result.k), v = RowsIn(result.v);
  const auto q_norm = RowNormOf(layout.q_norm), k_norm = RowNormOf(layout.k_norm);
  cpu::ParallelFor(tokens, joined.size(1), [&](int64_t t) {
    const cpu::RowLoops& loops = Loops();
    float* const normed = HeadScratch(dim);
    for (int h = 0; h < heads + kv_heads; ++h) {
      const auto& norm = h < heads ? q_norm : k_norm;
      const Row head = input[t] + h * dim;
      if (norm.weight) loops.Normalize(head, norm, dim, normed);
      loops.Rotate(norm.weight ? normed : head, cos[t], sin[t], 1, dim / 2,
                   h < heads ? q[t] + h * dim : k[t] + (h - heads) * dim);
    }
    cpu::Copy(input[t] + (heads + kv_heads) * dim, kv_heads * dim, v[t]);
  });
  if (cache != nullptr) StoreInCache(result, *cache, slots);
  return result;
}

at::Tensor CpuOps::SplitAndRotateBackward(const Qkv& grad, const at::Tensor& joined,
                                          const HeadLayout& layout, const Rotary& rotary,
                                          Margins margins) const {
  const int heads = layout.heads, kv_heads = layout.kv_heads, dim = layout.head_dim;
  at::Tensor result =
      EmptyRows(grad.q, grad.q.size(0), int64_t{heads + 2 * kv_heads} * dim, margins);
  const Rows input = RowsIn(joined), cos = RowsIn(rotary.cos), sin = RowsIn(rotary.sin);
  const Rows q = RowsIn(grad.q), k = RowsIn(grad.k), v = RowsIn(grad.v), out = RowsIn(result);
  const auto q_norm = RowNormOf(layout.q_norm), k_norm = RowNormOf(layout.k_norm);
  cpu::ParallelFor(result.size(0), result.size(1), [&](int64_t t) {
    const cpu::RowLoops& loops = Loops();
    float* const rotated = HeadScratch(dim);
    for (int h = 0; h < heads + kv_heads; ++h) {
      const auto& norm = h < heads ? q_norm : k_norm;
      const Row head = out[t] + h * dim;
      loops.Rotate(h < heads ? q[t] + h * dim : k[t] + (h - heads) * dim, cos[t], sin[t], -1,
                   dim / 2, norm.weight ? rotated : head);
      if (norm.weight) loops.NormalizeBackward(rotated, input[t] + h * dim, norm, {}, dim, head);
    }
    cpu::Copy(v[t], kv_heads * dim, out[t] + (heads + kv_heads) * dim);
  });
  return result;
}

at::Tensor CpuOps::GatedActivation(const at::Tensor& gate_up, Activation activation,
                                   Margins margins) const {
  const int width = gate_up.size(1) / 2;
  at::Tensor result = EmptyRows(gate_up, gate_up.size(0), width, margins);
  const Rows input = RowsIn(gate_up), out = RowsIn(result);
  cpu::ParallelFor(gate_up.size(0), gate_up.size(1), [&](int64_t t) {
    Loops().Gate(input[t], activation == Activation::kGeluTanh, width, out[t]);
  });
  return result;
}

at::Tensor CpuOps::GatedActivationBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                           Activation activation, Margins margins) const {
  at::Tensor result = EmptyRows(gate_up, gate_up.size(0), gate_up.size(1), margins);
  const Rows upstream = RowsIn(grad), input = RowsIn(gate_up), out = RowsIn(result);
  const int width = grad.size(1);
  cpu::ParallelFor(gate_up.size(0), gate_up.size(1), [&](int64_t t) {
    Loops().GateBackward(upstream[t], input[t], activation == Activation::kGeluTanh, width, out[t]);
  });
  return result;
}

at::Tensor CpuOps::Dropout(const at::Tensor& x, const at::Tensor& keys, uint64_t salt,
                           float probability) const {
  at::Tensor result = EmptyLike(x);
  const Rows input = RowsIn(x), out = RowsIn(result);
  const uint64_t* const row_keys = Data<uint64_t>(keys);
  const uint32_t threshold = DropoutThreshold(probability);
  const int width = x.size(1);
  cpu::ParallelFor(x.size(0), width, [&](int64_t t) {
    Loops().Drop(input[t], Derive(row_keys[t], salt), threshold, 1 / (1 - probability), width,
                 out[t]);
  });
  return result;
}

}  // namespace cohort::kernels
