#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "kernels/draws.h"
#include "kernels/ops.h"
#include "kernels/reference/random.h"

namespace cohort::kernels {
namespace {

at::Tensor Float(const at::Tensor& x) { return x.to(at::kFloat); }

at::Tensor InverseRms(const at::Tensor& x, const Norm& norm) {
  return x.square().mean(-1, /*keepdim=*/true).add(norm.epsilon).rsqrt();
}

at::Tensor Normalize(const at::Tensor& x, const Norm& norm) {
  if (!norm.weight.defined()) return x;
  return x.mul(InverseRms(x, norm)).mul(Float(norm.weight).add(norm.offset));
}

at::Tensor NormalizeBackward(const at::Tensor& grad, const at::Tensor& x, const Norm& norm) {
  const at::Tensor inverse = InverseRms(x, norm);
  const at::Tensor unit = x.mul(inverse);
  const at::Tensor scaled = grad.mul(Float(norm.weight).add(norm.offset));
  return scaled.sub(unit.mul(scaled.mul(unit).mean(-1, /*keepdim=*/true))).mul(inverse);
}

// x: [tokens, heads, head_dim]. A direction of -1 rotates back, which is also the gradient.
at::Tensor Rotate(const at::Tensor& x, const Rotary& rotary, int direction) {
  const at::Tensor cos = rotary.cos.unsqueeze(1);
  const at::Tensor sin = rotary.sin.unsqueeze(1).mul(direction);
  const auto halves = x.chunk(2, -1);
  return at::cat(
      {halves[0].mul(cos).sub(halves[1].mul(sin)), halves[1].mul(cos).add(halves[0].mul(sin))}, -1);
}

Qkv Split(const at::Tensor& joined, const HeadLayout& layout) {
  const auto parts = joined.unflatten(1, {layout.heads + 2 * layout.kv_heads, layout.head_dim})
                         .split_with_sizes({layout.heads, layout.kv_heads, layout.kv_heads}, 1);
  return {parts[0], parts[1], parts[2]};
}

at::Tensor Activate(const at::Tensor& gate, Activation activation) {
  return activation == Activation::kSilu ? at::silu(gate) : at::gelu(gate, "tanh");
}

}  // namespace

NormOutput Ops::AddRmsNorm(const at::Tensor& x, const at::Tensor& residual, const Norm& norm,
                           Margins margins) const {
  const at::Tensor sum = residual.defined() ? x.add(residual) : x;
  return {CopyWithMargins(Normalize(Float(sum), norm).to(x.scalar_type()), margins), sum};
}

at::Tensor Ops::AddRmsNormBackward(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                                   const at::Tensor& sum, const Norm& norm, Margins margins) const {
  const at::Tensor grad = NormalizeBackward(Float(grad_normed), Float(sum), norm);
  if (grad_sum.defined()) grad.add_(grad_sum);
  return CopyWithMargins(grad.to(sum.scalar_type()), margins);
}

Qkv Ops::SplitAndRotate(const at::Tensor& joined, const HeadLayout& layout, const Rotary& rotary,
                        const KvPages* cache, const at::Tensor& slots) const {
  const auto finish = [&](const at::Tensor& x, const Norm& norm) {
    return Rotate(Normalize(Float(x), norm), rotary, 1).to(joined.scalar_type());
  };
  const Qkv parts = Split(joined, layout);
  Qkv result = {finish(parts.q, layout.q_norm), finish(parts.k, layout.k_norm),
                parts.v.clone(at::MemoryFormat::Contiguous)};
  if (cache != nullptr) StoreInCache(result, *cache, slots);
  return result;
}

at::Tensor Ops::SplitAndRotateBackward(const Qkv& grad, const at::Tensor& joined,
                                       const HeadLayout& layout, const Rotary& rotary,
                                       Margins margins) const {
  const auto undo = [&](at::Tensor Qkv::* part, const Norm& norm) {
    at::Tensor result = Rotate(Float(grad.*part), rotary, -1);
    if (norm.weight.defined()) {
      result = NormalizeBackward(result, Float(Split(joined, layout).*part), norm);
    }
    return result.to(grad.q.scalar_type());
  };
  const at::Tensor heads =
      at::cat({undo(&Qkv::q, layout.q_norm), undo(&Qkv::k, layout.k_norm), grad.v}, 1);
  return CopyWithMargins(heads.flatten(1), margins);
}

at::Tensor Ops::GatedActivation(const at::Tensor& gate_up, Activation activation,
                                Margins margins) const {
  const auto halves = Float(gate_up).chunk(2, 1);
  const at::Tensor gated = Activate(halves[0], activation).mul(halves[1]);
  return CopyWithMargins(gated.to(gate_up.scalar_type()), margins);
}

at::Tensor Ops::GatedActivationBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                        Activation activation, Margins margins) const {
  const auto halves = Float(gate_up).chunk(2, 1);
  const at::Tensor grad_activated = halves[1].mul(grad);
  const at::Tensor grad_gate = activation == Activation::kSilu
                                   ? at::silu_backward(grad_activated, halves[0])
                                   : at::gelu_backward(grad_activated, halves[0], "tanh");
  const at::Tensor both = at::cat({grad_gate, Activate(halves[0], activation).mul(grad)}, 1);
  return CopyWithMargins(both.to(grad.scalar_type()), margins);
}

at::Tensor Ops::Dropout(const at::Tensor& x, const at::Tensor& keys, uint64_t salt,
                        float probability) const {
  const int64_t width = x.size(1);
  const at::Tensor draws = reference::Derive(
      reference::Derive(keys, salt).unsqueeze(1),
      at::arange((width + kDropoutsPerDraw - 1) / kDropoutsPerDraw, keys.options()));
  const at::Tensor bits = draws.unsqueeze(2)
                              .bitwise_right_shift(at::arange(0, 64, kDropoutBits, keys.options()))
                              .bitwise_and((1 << kDropoutBits) - 1);
  const at::Tensor dropped =
      bits.flatten(1).narrow(1, 0, width).lt(int64_t{DropoutThreshold(probability)});
  return Float(x).mul(1 / (1 - probability)).masked_fill_(dropped, 0).to(x.scalar_type());
}

}  // namespace cohort::kernels
