#include "kernels/cpu/kv_pages.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/tensor_rows.h"
#include "kernels/fp8.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace cpu {
namespace {

// One token's key or value in one head of an FP8 cache.
struct Fp8Head {
  Fp8Head(const KvPages& cache, int64_t slot, int kv_head, bool is_key)
      : dim(Size(cache.keys, 3)),
        index(HeadAt(slot, Size(cache.keys, 1), kv_head)),
        codes(Data<uint8_t>(is_key ? cache.keys : cache.values) + index * dim),
        factors(Data<uint8_t>(is_key ? cache.key_factors : cache.value_factors) +
                index * Fp8FactorBytes(dim, is_key)),
        is_key(is_key) {}

  using Vector = float[kFp8Vector];

  // It divides x by the head's power.
  void Write(float* x, const float* weights) const {
    uint32_t largest = 0;
    for (int i = 0; i < dim; ++i) largest = std::max(largest, MagnitudeOf(x[i]));
    std::fill_n(factors, Fp8FactorBytes(dim, is_key), 0);
    factors[0] = Fp8Exponent(largest);
    Loops().Scale(x, dim, 1 / Fp8Power(factors[0]), x);
    const auto* const vectors = reinterpret_cast<const Vector*>(x);
    const int each = Fp8Block(is_key) / kFp8Vector;
    for (int block = 0; block < dim / Fp8Block(is_key); ++block) {
      const int first = block * each, end = first + each;
      const int step = BestFp8Step([&](int tried) {
        float error = 0;
        for (int i = first; i < end; ++i)
          error += Fp8Error(vectors[i], reinterpret_cast<const Vector*>(weights)[i], tried);
        return error;
      });
      factors[1 + block / 2] |= step << block % 2 * 4;
      for (int i = first; i < end; ++i) {
        const uint64_t bytes = Fp8Codes(vectors[i], step);
        std::memcpy(codes + i * kFp8Vector, &bytes, kFp8Vector);
      }
    }
  }

  const int dim;
  const int64_t index;
  uint8_t *const codes, *const factors;
  const bool is_key;
};

// A product with a subnormal number is slow, so each code is worked out once.
const std::array<float, 256> kFp8Values = [] {
  std::array<float, 256> values;
  for (uint32_t code = 0; code < values.size(); ++code) values[code] = Fp8Value(code);
  return values;
}();

float* HeadFloats(int dim) {
  thread_local Buffer<float> buffer;
  return buffer.Get(dim);
}

}  // namespace

KeyRows PageOf(const KvPages& cache, int64_t page, int kv_head) {
  const auto rows = [&](const at::Tensor& pages) {
    return Rows{RowsIn(pages)[page] + kv_head * pages.stride(1), pages.size(3)};
  };
  return {rows(cache.keys), rows(cache.values)};
}

KeyRows ReadFp8(const KvPages& cache, const int* pages, int kv_head, int length, bool as_bfloat16) {
  thread_local Buffer<float> buffer;
  const int64_t dim = cache.keys.size(3);
  const Rows keys = {{buffer.Get(2 * dim * length), as_bfloat16}, dim};
  const KeyRows rows = {keys, keys.From(length)};
  float* const x = HeadFloats(dim);
  for (int token = 0; token < length; ++token) {
    const int64_t slot = int64_t{pages[token / kPageTokens]} * kPageTokens + token % kPageTokens;
    for (const bool is_key : {true, false}) {
      const Fp8Head head(cache, slot, kv_head, is_key);
      for (int column = 0; column < dim; column += kFp8Vector) {
        const float scale = Fp8ScaleAt(head.factors, is_key, column);
        for (int i = column; i < column + kFp8Vector; ++i) x[i] = kFp8Values[head.codes[i]] * scale;
      }
      Loops().Scale(x, dim, 1, (is_key ? rows.keys : rows.values)[token]);
    }
  }
  return rows;
}

}  // namespace cpu

void CpuOps::StoreInCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots) const {
  const int64_t tokens = slots.size(0), slot_count = cache.keys.size(0) * kPageTokens;
  const int kv_heads = Size(qkv.k, 1), dim = Size(qkv.k, 2);
  const int64_t* const all = Data<int64_t>(slots);
  for (int64_t t = 0; t < tokens; ++t)
    TORCH_CHECK(all[t] >= 0 && all[t] < slot_count, "Slot ", all[t], " is outside the cache");
  const cpu::Rows k = cpu::RowsIn(qkv.k), v = cpu::RowsIn(qkv.v);
  // Rows may share the spare slot, so threads take heads.
  cpu::ParallelFor(kv_heads, tokens * dim * (cache.is_fp8() ? kFp8Steps : 1), [&](int64_t head) {
    for (int64_t t = 0; t < tokens; ++t) {
      if (!cache.is_fp8()) {
        const cpu::KeyRows page = cpu::PageOf(cache, all[t] / kPageTokens, head);
        cpu::Copy(k[t] + head * dim, dim, page.keys[all[t] % kPageTokens]);
        cpu::Copy(v[t] + head * dim, dim, page.values[all[t] % kPageTokens]);
        continue;
      }
      float *const x = cpu::HeadFloats(2 * dim), *const weights = x + dim;
      const int sharing = Size(qkv.q, 1) / kv_heads;
      std::fill_n(weights, dim, 0);
      for (int64_t i = head * sharing; i < (head + 1) * sharing; ++i) {
        const cpu::Row q = cpu::RowsIn(qkv.q)[t] + i * dim;
        cpu::Loops().Multiply(q, q, dim, x);
        cpu::Loops().Add(weights, x, dim, weights);
      }
      for (const bool is_key : {true, false}) {
        if (!is_key) std::fill_n(weights, dim, 1);
        cpu::Loops().Scale((is_key ? k : v)[t] + head * dim, dim, 1, x);
        cpu::Fp8Head(cache, all[t], head, is_key).Write(x, weights);
      }
    }
  });
}

}  // namespace cohort::kernels
