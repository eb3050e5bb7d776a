#include <ATen/ops/randint.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>

#include "kernels/full_attention.h"
#include "kernels/packed_plan.h"
#include "kernels/trials/trial.h"

namespace cohort::kernels {
namespace {

constexpr int kWindow = 30;  // Short enough to matter at these lengths.

}  // namespace

// The twin is in float32, since a CPU's bfloat16 rounds more than tensor cores do.
Results Trial::TowerAttention() {
  const c10::AutoGradMode with_autograd(true);
  const auto input = [&] {
    const at::Tensor x = Random({2, 70, 2, shapes_.tower_head_dim}).transpose(1, 2);
    return (device_.is_cpu() ? x.to(at::kFloat) : x).requires_grad_(shapes_.tower_learns);
  };
  const at::Tensor q = input(), k = input(), v = input();
  const at::Tensor out = FullAttention(q, k, v, choices_);
  if (!shapes_.tower_learns) return {out};
  out.backward(input().detach());
  return {out.detach(), q.grad(), k.grad(), v.grad()};
}

Results Trial::Decode() { return DecodeFrom(/*fp8=*/false); }

Results Trial::Fp8Decode() { return DecodeFrom(/*fp8=*/true); }

// Near a tie, kernels may round a value, or choose a step, differently. So only how much of each
// key and value they keep is compared.
Results Trial::Fp8Store() {
  const KvPages cache = EmptyCache(3, /*fp8=*/true);
  const Qkv qkv = RandomQkv(kProductRows, shapes_.heads, shapes_.kv_heads, shapes_.head_dim);
  const at::Tensor slots = Counting(kProductRows, 2);
  ops_.StoreInCache(qkv, cache, slots);
  return {KeptShare(cache, slots, qkv)};
}

Results Trial::Prefill() { return Packed({1, 19, {1, 70}}, /*training=*/false); }

Results Trial::ShortPrompt() { return Packed({1, 19, {1, 70}}, /*training=*/true); }

Results Trial::LongPrompt() { return Packed({2, 70, {1, 3, 1, 2}}, /*training=*/true); }

// No query sees whole tiles of the sample's copy of the prompt, whose gradient must still be 0.
Results Trial::PastWindow() { return Packed({1, 300, {70}}, /*training=*/true); }

// Where keys end halfway through a tile, cuDNN 9.19 has scored the rest as 0. Beside a
// log-sum-exp under -88.7, as Qwen2.5 has, their weights then overflow.
Results Trial::LowScores() { return Packed({1, 64, {128, 1}}, /*training=*/true, /*score=*/-120); }

Results Trial::LowPromptScores() {
  return Packed({1, 64, {2, 1, 1}}, /*training=*/true, /*score=*/-120);
}

KvPages Trial::EmptyCache(int pages, bool fp8) const {
  KvPages cache;
  cache.ForEachTensor(
      pages, shapes_.kv_heads, shapes_.head_dim, type_, fp8,
      [&](at::Tensor& tensor, const std::vector<int64_t>& sizes, at::ScalarType type) {
        tensor = at::zeros(sizes, at::device(device_).dtype(type));
      });
  return cache;
}

// The squared error of what the cache has at the slots, over the squares of what it should have,
// is about 0.0004 for FP8. This is 1 less ten times that.
at::Tensor Trial::KeptShare(const KvPages& cache, const at::Tensor& slots, const Qkv& wanted) {
  const Qkv read = cache.Read(slots, at::kFloat);
  const auto share = [](const at::Tensor& x, const at::Tensor& exact) {
    return x.sub(exact).square().sum().div(exact.to(at::kFloat).square().sum()).mul(-10).add(1);
  };
  return at::stack({share(read.k, wanted.k), share(read.v, wanted.v)});
}

// With FP8, the new tokens are stored first, and then the rows attend to the same codes on every
// device.
Results Trial::DecodeFrom(bool fp8) {
  SyntheticGroups groups = {2, 70, {100, 1, 33}};
  groups.samples.resize(std::min(shapes_.group_size, 16), 5);
  const DecodeLayout layout = groups.Layout(shapes_.heads, device_);
  const int rows = groups.Rows(), dim = shapes_.head_dim;
  const at::Tensor angles = Floats({rows, dim / 2});
  NewTokens tokens = {Random({rows, (shapes_.heads + 2 * shapes_.kv_heads) * dim}),
                      RandomHeads(),
                      {angles.cos(), angles.sin()},
                      LastSlots(layout)};
  const KvPages cache = EmptyCache(groups.Pages(), fp8);
  Results results;
  if (fp8) {
    ops_.DecodeAttention(tokens, cache, layout, {}, {});
    const Qkv exact = ops_.SplitAndRotate(tokens.joined, tokens.heads, tokens.rotary, nullptr, {});
    results.push_back(KeptShare(cache, tokens.slots, exact));
    tokens.heads.kv_heads = 0;
    tokens.joined = Random({rows, shapes_.heads * dim});
    for (const at::Tensor& factors : {cache.key_factors, cache.value_factors}) {
      factors.copy_(at::randint(256, factors.sizes(), generator_, at::kByte));
      factors.select(3, 0).remainder_(3).add_(119);
    }
  }
  for (const at::Tensor& half : {cache.keys, cache.values}) {
    const at::Tensor x = at::randn(half.sizes(), generator_);
    half.copy_(fp8 ? x.mul(64).to(at::kFloat8_e4m3fn).view(at::kByte) : x);
  }
  for (const AttentionOptions& options : Attentions())
    results.push_back(ops_.DecodeAttention(tokens, cache, layout, options, kMargins));
  results.insert(results.end(), {cache.keys, cache.values});
  return results;
}

// `score` is added to all scores.
Results Trial::Packed(const SyntheticGroups& groups, bool training, double score) {
  const auto plan = PlanPackedAttention(groups.Segments(), device_, training);
  const Qkv qkv = RandomQkv(groups.Tokens(), shapes_.heads, shapes_.kv_heads, shapes_.head_dim);
  if (score != 0) {
    qkv.q.select(2, 0).fill_(score * std::sqrt(shapes_.head_dim));
    qkv.k.select(2, 0).fill_(1);
  }
  Results results;
  for (const AttentionOptions& options : Attentions()) {
    // No library has a window in two passes.
    const bool is_own = choices_.attention(training)[0] == Provider::kOwn;
    if (options.window > 0 && plan->tables.passes.size() > 1 && !is_own) continue;
    const AttentionOutput output = ops_.PackedAttention(qkv, *plan, options, kMargins);
    results.push_back(output.out);
    if (!training) continue;
    const Qkv grad = ops_.PackedAttentionBackward(CopyWithMargins(Random(qkv.q.sizes()), kMargins),
                                                  qkv, output, *plan, options);
    results.insert(results.end(), {grad.q, grad.k, grad.v});
  }
  return results;
}

std::vector<AttentionOptions> Trial::Attentions() const {
  const float scale = 1 / std::sqrt(static_cast<float>(shapes_.head_dim));
  std::vector<AttentionOptions> all = {{scale, shapes_.attention_softcap}};
  if (shapes_.windowed) all.push_back({scale, shapes_.attention_softcap, kWindow});
  return all;
}

}  // namespace cohort::kernels
