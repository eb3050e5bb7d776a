#include "kernels/trials/trial.h"

namespace cohort::kernels {

Results Trial::Norms() {
  const at::Tensor x = Random({kTokens, shapes_.hidden}), residual = Random(x.sizes());
  const Norm norm = RandomNorm(shapes_.hidden);
  const NormOutput output = ops_.AddRmsNorm(x, residual, norm, kMargins);
  const at::Tensor grad = CopyWithMargins(x, {.after = 32});
  const at::Tensor grad_sum = CopyWithMargins(residual, kMargins);
  return {output.normed, output.sum,
          ops_.AddRmsNormBackward(grad, grad_sum, output.sum, norm, kMargins)};
}

Results Trial::Rotation() { return Rotate(RandomHeads()); }

Results Trial::TowerRotation() { return Rotate({2, 2, shapes_.tower_head_dim}); }

Results Trial::Gates() {
  const at::Tensor gate_up = Random({kTokens, 2 * shapes_.inner});
  const at::Tensor grad = Random({kTokens, shapes_.inner});
  return {ops_.GatedActivation(gate_up, activation(), kMargins),
          ops_.GatedActivationBackward(grad, gate_up, activation(), kMargins)};
}

Results Trial::Dropouts() {
  return {ops_.Dropout(Random({kTokens, shapes_.hidden}), Counting(kTokens, 1), 7, 0.25)};
}

Results Trial::Sampling() {
  const at::Tensor logits = Floats({kTokens, shapes_.vocabulary});
  Results results;
  for (const UniformSampling& options : {UniformSampling{}, {{0}}, {Policy(), 40, 0.8}}) {
    const Samples samples = ops_.Sample(logits.mul(3), Counting(kTokens, 1), options.For(logits));
    results.insert(results.end(), {samples.tokens, samples.logprobs});
  }
  return results;
}

// The kernel sees only the logits, so a narrow output layer does.
Results Trial::LogProbs() {
  const at::Tensor hidden = Random({kTokens, 64}).div(4);
  const at::Tensor weight = Random({shapes_.vocabulary, 64});
  const TokenLogProbs result =
      ops_.FusedLogProbs(hidden, weight, Counting(kTokens, 7), Policy(), /*with_grad=*/true);
  return {result.logprobs, result.entropy, result.grad_hidden};
}

Results Trial::Rotate(const HeadLayout& layout) {
  const int dim = layout.head_dim;
  const at::Tensor joined = Random({kTokens, (layout.heads + 2 * layout.kv_heads) * dim});
  const at::Tensor angles = Floats({kTokens, dim / 2});
  const Rotary rotary = {angles.cos(), angles.sin()};
  const at::Tensor keys = Random({2, layout.kv_heads, kPageTokens, dim});
  const KvPages cache = {keys, Random(keys.sizes())};
  const Qkv qkv = ops_.SplitAndRotate(joined, layout, rotary, &cache, Counting(kTokens, 13));
  const Qkv grad = RandomQkv(kTokens, layout.heads, layout.kv_heads, dim);
  const at::Tensor back = ops_.SplitAndRotateBackward(grad, joined, layout, rotary, kMargins);
  return {qkv.q, qkv.k, qkv.v, cache.keys, cache.values, back};
}

LogitOptions Trial::Policy() const {
  return {0.7, shapes_.logit_softcap, Counting(shapes_.vocabulary, 1).remainder(7).eq(3)};
}

}  // namespace cohort::kernels
