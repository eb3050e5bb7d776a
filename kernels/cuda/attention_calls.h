#pragma once

#include "kernels/cuda/calls.h"
#include "kernels/packed_attention.h"
#include "kernels/pointers.h"

// What the calls of decode attention and of packed attention share.
namespace cohort::kernels {

template <typename... Tensors>
bool FitTensorCores(const at::Tensor& q, const Tensors&... others) {
  return !IsFloat32(q) && FitsTensorCores(Size(q, 2)) &&
         cuda::AreAligned(q.data_ptr(), others.data_ptr()...) && (others.stride(0) | ...) % 8 == 0;
}

inline cuda::ScoreRule RuleOf(const AttentionOptions& options) {
  constexpr int kUnlimitedWindow = 1 << 30;
  return {options.scale, options.softcap, options.window > 0 ? options.window : kUnlimitedWindow};
}

}  // namespace cohort::kernels
