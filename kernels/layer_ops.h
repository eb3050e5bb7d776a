#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "kernels/kv_pages.h"
#include "kernels/margins.h"

// The memory-bound parts of a decoder layer, forward and backward. Activations and weights share
// one type, float32 or bfloat16, and are contiguous; arithmetic is in float32. Weights are frozen,
// so a backward op returns only the gradient of its input. No op synchronises with the host, and a
// CUDA graph can capture each. An undefined tensor means "none". `margins` are those of the result
// that a projection reads next.
namespace cohort::kernels {

struct Norm {
  at::Tensor weight;  // [width]
  float epsilon = 0;
  float offset = 0;  // The scale is offset + weight.
};

struct NormOutput {
  at::Tensor normed;
  at::Tensor sum;  // x + residual, or x itself without a residual.
};

// x, residual: [tokens, width]. The inputs are left as they are.
NormOutput AddRmsNorm(const at::Tensor& x, const at::Tensor& residual, const Norm& norm,
                      Margins margins = {});

// The gradient of `sum`: what flows back through the norm, plus `grad_sum` if there is one.
// Both may have margins of their own.
at::Tensor AddRmsNormBackward(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                              const at::Tensor& sum, const Norm& norm, Margins margins = {});

struct Rotary {
  at::Tensor cos, sin;  // [tokens, head_dim / 2] float32, applied in the rotate-half form.
};

struct HeadLayout {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  Norm q_norm, k_norm;  // Per head, before the rotation. Their weights may be undefined.
};

// Splits joined: [tokens, (heads + 2 kv_heads) * head_dim], then normalises and rotates q and k.
// With `cache`, k and v are also stored at slots: [tokens] int64, which are all valid. Rows that
// are only padding share a spare slot.
Qkv SplitAndRotate(const at::Tensor& joined, const HeadLayout& layout, const Rotary& rotary,
                   const KvPages* cache = nullptr, const at::Tensor& slots = {});

// The gradient of `joined`. Only the norms read `joined`, so it may be undefined without them.
at::Tensor SplitAndRotateBackward(const Qkv& grad, const at::Tensor& joined,
                                  const HeadLayout& layout, const Rotary& rotary,
                                  Margins margins = {});

enum class Activation { kSilu, kGeluTanh };

// activation(gate) * up, for gate_up: [tokens, 2 * width] with the gate first.
at::Tensor GatedActivation(const at::Tensor& gate_up, Activation activation, Margins margins = {});
at::Tensor GatedActivationBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                   Activation activation, Margins margins = {});

// Zeroes each element of x: [tokens, width] with the given probability and scales the rest up. The
// mask is a pure function of keys[token] (int64), `salt` and the column, so the op is its own
// backward.
at::Tensor Dropout(const at::Tensor& x, const at::Tensor& keys, uint64_t salt, float probability);

}  // namespace cohort::kernels
