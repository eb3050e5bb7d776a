#include <ATen/ops/cat.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>

#include <cmath>

#include "kernels/ops.h"

namespace cohort::kernels {

at::Tensor Ops::DeltaNetStep(const at::Tensor& joined, const DeltaNetWeights& weights,
                             const DeltaStates& states, const at::Tensor& sources,
                             const at::Tensor& targets, Margins margins) const {
  const int heads = weights.value_heads;
  const at::Tensor slots = at::cat({sources, targets}).cpu().view({2, -1});
  at::Tensor out = EmptyRows(joined, joined.size(0), weights.values(), margins).zero_();
  for (int64_t row = 0; row < joined.size(0); ++row) {
    const int source = slots[0][row].item<int>(), target = slots[1][row].item<int>();
    if (target == 0) continue;
    const auto parts = joined[row]
                           .to(at::kFloat)
                           .split_with_sizes({weights.channels(), weights.values(), heads, heads});
    const at::Tensor window = at::cat({states.tails[source], parts[0].unsqueeze(0)});
    const auto qkv = at::silu(window.mul(weights.convolution).sum(0))
                         .split_with_sizes({weights.keys(), weights.keys(), weights.values()});
    const auto unit = [&](const at::Tensor& flat) {
      const at::Tensor x = flat.view({-1, 1, weights.key_dim});
      return x.mul(x.square().sum(2, /*keepdim=*/true).add(kDeltaKeyEpsilon).rsqrt())
          .repeat_interleave(heads / weights.key_heads, 0);
    };
    const at::Tensor q = unit(qkv[0]).div(std::sqrt(weights.key_dim)), k = unit(qkv[1]);
    const at::Tensor decay = at::softplus(parts[3].add(weights.bias)).mul(weights.rate).neg().exp();
    const at::Tensor state = states.matrices[source].mul(decay.view({heads, 1, 1}));
    const at::Tensor error = qkv[2].view({heads, 1, -1}).sub(k.bmm(state));
    state.addcmul_(k.mT(), error.mul(parts[2].sigmoid().view({heads, 1, 1})));
    const at::Tensor read = q.bmm(state);
    const at::Tensor inverse = read.square().mean(2, /*keepdim=*/true).add(weights.epsilon).rsqrt();
    out[row].copy_(read.mul(inverse).mul(weights.norm).flatten().mul(at::silu(parts[1])));
    states.matrices[target].copy_(state);
    states.tails[target].copy_(window.slice(0, 1));
  }
  return out;
}

}  // namespace cohort::kernels
