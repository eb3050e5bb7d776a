#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/scratch.h"

namespace cohort::kernels {

struct Qkv {
  at::Tensor q;     // [tokens, heads, head_dim]
  at::Tensor k, v;  // [tokens, kv_heads, head_dim]
};

// One layer's paged cache. A token's slot is page * kPageTokens + its place in the page. Slots that
// hold no token have finite leftovers.
struct KvPages {
  bool is_fp8() const { return key_factors.defined(); }

  // Calls `need` for each tensor that a cache of this kind has. FP8 needs a head_dim that is a
  // multiple of kFp8HeadMultiple.
  void ForEachTensor(
      int64_t pages, int kv_heads, int head_dim, at::ScalarType type, bool fp8,
      absl::FunctionRef<void(at::Tensor&, std::vector<int64_t>, at::ScalarType)> need);

  // The keys and values at slots: [tokens] int64, by plain ATen.
  Qkv Read(const at::Tensor& slots, at::ScalarType type) const;

  // [pages, kv_heads, kPageTokens, head_dim], in the activations' type or else as bytes of e4m3.
  at::Tensor keys, values;
  // Only for FP8: [pages, kv_heads, kPageTokens, Fp8FactorBytes].
  at::Tensor key_factors, value_factors;
};

}  // namespace cohort::kernels
