// The cache in plain ATen, whose own e4m3 type does the rounding.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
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

at::Tensor PowersOf(const at::Tensor& exponents) {
  return exponents.to(at::kInt).bitwise_left_shift_(23).view(at::kFloat);
}

// x: [tokens, kv_heads, head_dim], and the weights of its errors. Returns its codes and its
// factors.
std::pair<at::Tensor, at::Tensor> Encode(const at::Tensor& x, const at::Tensor& weights,
                                         bool is_key) {
  constexpr double kLargestCode = 448, kBias = 127;
  const at::Tensor exponents = x.abs()
                                   .amax(2, /*keepdim=*/true)
                                   .to(at::kDouble)
                                   .div_(kLargestCode)
                                   .log2_()
                                   .ceil_()
                                   .add_(kBias)
                                   .nan_to_num_(0xFF)
                                   .clamp_(kLeastFp8Exponent, 0xFF)
                                   .to(at::kByte);
  const auto blocks = [&](const at::Tensor& all) {
    return all.unflatten(2, {-1, Fp8Block(is_key)});
  };
  const at::Tensor scaled = blocks(x.div(PowersOf(exponents)));
  std::vector<at::Tensor> errors;
  for (int step = 0; step < kFp8Steps; ++step) {
    const at::Tensor rounded = scaled.div(Fp8Factor(step)).to(at::kFloat8_e4m3fn).to(at::kFloat);
    errors.push_back(
        rounded.mul_(Fp8Factor(step)).sub_(scaled).square_().mul_(blocks(weights)).sum(3));
  }
  const at::Tensor steps = at::stack(errors).argmin(0).to(at::kByte);
  const at::Tensor codes = scaled.div_(FactorsOf(steps).unsqueeze(3)).to(at::kFloat8_e4m3fn);
  const at::Tensor pairs = steps.slice(2, 0, {}, 2).add(steps.slice(2, 1, {}, 2), /*alpha=*/16);
  return {codes.view(at::kByte), at::cat({exponents, pairs}, 2)};
}

at::Tensor Decode(const at::Tensor& codes, const at::Tensor& factors, bool is_key) {
  const at::Tensor pairs = factors.slice(2, 1);
  const at::Tensor steps = at::stack({pairs.bitwise_and(15), pairs.bitwise_right_shift(4)}, 3);
  at::Tensor x = codes.view(at::kFloat8_e4m3fn).to(at::kFloat);
  x.unflatten(2, {-1, 2, Fp8Block(is_key)}).mul_(FactorsOf(steps).unsqueeze(4));
  return x.mul_(PowersOf(factors.narrow(2, 0, 1)));
}

}  // namespace

void KvPages::ForEachTensor(
    int64_t pages, int kv_heads, int head_dim, at::ScalarType type, bool fp8,
    absl::FunctionRef<void(at::Tensor&, std::vector<int64_t>, at::ScalarType)> need) {
  for (at::Tensor* half : {&keys, &values})
    need(*half, {pages, kv_heads, kPageTokens, head_dim}, fp8 ? at::kByte : type);
  if (!fp8) return;
  need(key_factors, {pages, kv_heads, kPageTokens, Fp8FactorBytes(head_dim, true)}, at::kByte);
  need(value_factors, {pages, kv_heads, kPageTokens, Fp8FactorBytes(head_dim, false)}, at::kByte);
}

Qkv KvPages::Read(const at::Tensor& slots, at::ScalarType type) const {
  const at::Tensor rows = RowsAt(*this, slots);
  const auto read = [&](const at::Tensor& pages) {
    return pages.flatten(0, 2).index_select(0, rows).view({-1, pages.size(1), pages.size(3)});
  };
  if (!is_fp8()) return {{}, read(keys), read(values)};
  return {{},
          Decode(read(keys), read(key_factors), /*is_key=*/true).to(type),
          Decode(read(values), read(value_factors), /*is_key=*/false).to(type)};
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
  const at::Tensor weights = qkv.q.to(at::kFloat).square().unflatten(1, {qkv.k.size(1), -1}).sum(2);
  const auto [keys, key_factors] = Encode(qkv.k, weights, /*is_key=*/true);
  store(cache.keys, keys);
  store(cache.key_factors, key_factors);
  const auto [values, value_factors] = Encode(qkv.v, weights.fill_(1), /*is_key=*/false);
  store(cache.values, values);
  store(cache.value_factors, value_factors);
}

}  // namespace cohort::kernels
