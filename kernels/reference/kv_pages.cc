// The cache in plain ATen, whose own e4m3 type does the rounding.

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include "kernels/fp8.h"
#include "kernels/ops.h"

namespace cohort::kernels {
namespace {

// The rows of a cache's tensor that the slots' heads have: [tokens * kv_heads].
at::Tensor RowsAt(const KvPages& cache, const at::Tensor& slots) {
  const int64_t kv_heads = cache.keys.size(1);
  const at::Tensor page = slots.floor_divide(kPageTokens).unsqueeze(1);
  const at::Tensor place = slots.remainder(kPageTokens).unsqueeze(1);
  const at::Tensor heads = at::arange(kv_heads, slots.options());
  return page.mul(kv_heads).add(heads).mul(kPageTokens).add(place).flatten();
}

at::Tensor FactorsOf(const at::Tensor& steps) { return steps.div(kFp8Steps).add_(1); }

// x: [..., blocks, kFp8Block], divided by its scale.
at::Tensor BestSteps(const at::Tensor& x) {
  std::vector<at::Tensor> errors;
  for (int step = 0; step < kFp8Steps; ++step) {
    const at::Tensor rounded = x.div(Fp8Factor(step)).to(at::kFloat8_e4m3fn).to(at::kFloat);
    errors.push_back(rounded.mul_(Fp8Factor(step)).sub_(x).square_().sum(-1));
  }
  return at::stack(errors).argmin(0).to(at::kByte);
}

}  // namespace

void KvPages::ForEachTensor(
    int64_t pages, int kv_heads, int head_dim, at::ScalarType type, bool fp8,
    absl::FunctionRef<void(at::Tensor&, std::vector<int64_t>, at::ScalarType)> need) {
  for (at::Tensor* half : {&keys, &values})
    need(*half, {pages, kv_heads, kPageTokens, head_dim}, fp8 ? at::kByte : type);
  if (!fp8) return;
  need(scales, {pages, kv_heads, kPageTokens, 2}, at::kBFloat16);
  need(steps, {pages, kv_heads, kPageTokens, head_dim / kFp8ValuesPerStepByte}, at::kByte);
}

Qkv KvPages::Read(const at::Tensor& slots, at::ScalarType type) const {
  const at::Tensor rows = RowsAt(*this, slots);
  const auto read = [&](const at::Tensor& pages) {
    return pages.flatten(0, 2).index_select(0, rows).view({-1, pages.size(1), pages.size(3)});
  };
  if (!is_fp8()) return {{}, read(keys), read(values)};
  const at::Tensor both = read(scales), pairs = read(steps);
  const auto scaled = [&](const at::Tensor& pages, int which) {
    return read(pages).view(at::kFloat8_e4m3fn).to(at::kFloat).mul_(both.narrow(2, which, 1));
  };
  const at::Tensor factors =
      FactorsOf(at::stack({pairs.bitwise_and(15), pairs.bitwise_right_shift(4)}, 3));
  const at::Tensor k = scaled(keys, 0).unflatten(2, {-1, 2, kFp8Block});
  return {{}, k.mul_(factors.unsqueeze(4)).flatten(2).to(type), scaled(values, 1).to(type)};
}

void Ops::StoreInCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots) const {
  const at::Tensor rows = RowsAt(cache, slots);
  const auto store = [&](const at::Tensor& pages, const at::Tensor& x) {
    pages.flatten(0, 2).index_copy_(0, rows, x.reshape({-1, pages.size(3)}));
  };
  if (!cache.is_fp8()) {
    store(cache.keys, qkv.k);
    return store(cache.values, qkv.v);
  }
  const at::Tensor both = at::stack({qkv.k, qkv.v}, 2).to(at::kFloat);
  const at::Tensor scales =
      both.abs().amax(3).div_(kLargestFp8).clamp_min_(kLeastFp8Scale).to(at::kBFloat16);
  const at::Tensor blocks = both.div_(scales.unsqueeze(3)).unflatten(3, {-1, kFp8Block});
  const at::Tensor steps = BestSteps(blocks.select(2, 0));
  blocks.select(2, 0).div_(FactorsOf(steps).unsqueeze(3));
  const at::Tensor codes = blocks.to(at::kFloat8_e4m3fn).view(at::kByte);
  store(cache.keys, codes.select(2, 0));
  store(cache.values, codes.select(2, 1));
  store(cache.scales, scales);
  store(cache.steps, steps.slice(2, 0, {}, 2).add(steps.slice(2, 1, {}, 2), /*alpha=*/16));
}

}  // namespace cohort::kernels
