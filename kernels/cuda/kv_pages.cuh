#pragma once

#include "kernels/cuda/attention_tiles.cuh"
#include "kernels/fp8.h"

// Writing tokens to the cache, and reading its pages for tensor cores.
namespace cohort::kernels::cuda {
namespace {

__device__ __forceinline__ uint8_t* FactorsAt(const Pages& cache, int64_t head, bool is_key,
                                              int dim) {
  return (is_key ? cache.key_factors : cache.value_factors) + head * Fp8FactorBytes(dim, is_key);
}

// A whole warp stores one token's key and value of one head. query(i, column) points into one of
// the `queries` heads that weigh the key's errors. Without any, they count alike.
template <typename T, typename Query>
__device__ __forceinline__ void StoreFp8(const Pages& cache, int64_t head, const T* key,
                                         const T* value, int dim, int queries, Query query) {
  uint32_t largest[2] = {};
  for (int column = Lane() * kFp8Vector; column < dim; column += kWarp * kFp8Vector) {
    const Floats<kFp8Vector> k = Load<T, kFp8Vector>(key, column),
                             v = Load<T, kFp8Vector>(value, column);
#pragma unroll
    for (int i = 0; i < kFp8Vector; ++i) {
      largest[0] = max(largest[0], MagnitudeOf(k[i]));
      largest[1] = max(largest[1], MagnitudeOf(v[i]));
    }
  }
#pragma unroll
  for (uint32_t& x : largest) x = WarpReduce(x, [](uint32_t a, uint32_t b) { return max(a, b); });

  // The lanes run through the key's vectors and on through the value's.
  for (int first = 0; first < 2 * dim; first += kWarp * kFp8Vector) {
    const int place = first + Lane() * kFp8Vector, column = place % dim;
    const bool is_key = place < dim;
    const uint32_t exponent = Fp8Exponent(is_key ? largest[0] : largest[1]);
    Floats<kFp8Vector> x = Load<T, kFp8Vector>(is_key ? key : value, column), weights;
#pragma unroll
    for (int i = 0; i < kFp8Vector; ++i) {
      x[i] *= 1 / Fp8Power(exponent);
      weights[i] = is_key && queries > 0 ? 0 : 1;
    }
    for (int i = 0; i < queries && is_key; ++i) {
      const Floats<kFp8Vector> q = Load<T, kFp8Vector>(query(i, column), 0);
#pragma unroll
      for (int j = 0; j < kFp8Vector; ++j) weights[j] += q[j] * q[j];
    }
    // Two lanes share a value's block.
    const int step = BestFp8Step([&](int tried) {
      const float error = Fp8Error(x.values, weights.values, tried);
      const float other = __shfl_xor_sync(kAllLanes, error, 1);
      return is_key ? error : error + other;
    });
    const int pair = step | __shfl_sync(kAllLanes, step, Lane() + (is_key ? 1 : 2)) << 4;
    if (place >= 2 * dim) continue;
    static_cast<uint64_t*>(is_key ? cache.keys : cache.values)[(head * dim + column) / kFp8Vector] =
        Fp8Codes(x.values, step);
    uint8_t* const factors = FactorsAt(cache, head, is_key, dim);
    if (column == 0) factors[0] = exponent;
    if (column % (2 * Fp8Block(is_key)) == 0) factors[1 + column / (2 * Fp8Block(is_key))] = pair;
  }
}

template <typename T>
__device__ __forceinline__ float ReadCached(const Pages& cache, int64_t head, bool is_key, int dim,
                                            int column) {
  const void* const data = is_key ? cache.keys : cache.values;
  if (cache.key_factors == nullptr) return Load<T, 1>(data, head * dim + column)[0];
  return Fp8Value(static_cast<const uint8_t*>(data)[head * dim + column]) *
         Fp8ScaleAt(FactorsAt(cache, head, is_key, dim), is_key, column);
}

template <typename T>
__global__ void __launch_bounds__(kWarp) StoreFp8Kernel(StoreFp8Call call) {
  const int kv_heads = call.shape.kv_heads, dim = call.shape.head_dim;
  const int sharing = call.shape.heads / kv_heads;
  const int64_t source = (int64_t{blockIdx.x} * kv_heads + blockIdx.y) * dim;
  const T* const q = static_cast<const T*>(call.q) + source * sharing;
  StoreFp8(call.cache, HeadAt(call.slots[blockIdx.x], kv_heads, blockIdx.y),
           static_cast<const T*>(call.k) + source, static_cast<const T*>(call.v) + source, dim,
           sharing, [&](int i, int column) { return q + i * dim + column; });
}

void Run(const StoreFp8Call& call, Stream stream) {
  Launch(call.is_bf16 ? StoreFp8Kernel<Bf16> : StoreFp8Kernel<float>,
         dim3(call.tokens, call.shape.kv_heads), kWarp, 0, stream, call);
}

using PageScores = float[kPageTokens / 8][4];

// One head's keys or values of a page in shared memory, which one warp fetches and uses. `head` is
// that of its first token.
template <int D>
struct PlainPage {
  static constexpr int kDim = D;

  // The arguments are StoreFp8's.
  __device__ static void Write(const Pages& cache, int64_t head, const Bf16* key, const Bf16* value,
                               int /*queries*/, Tile<kTileQueries, D>& /*q*/) {
    using Bytes = Vector<uint32_t, 4>;
    if (Lane() >= D / 8) return;
    const int64_t index = head * D / 8 + Lane();
    static_cast<Bytes*>(cache.keys)[index] = reinterpret_cast<const Bytes*>(key)[Lane()];
    static_cast<Bytes*>(cache.values)[index] = reinterpret_cast<const Bytes*>(value)[Lane()];
  }

  __device__ static void LoadQuery(uint32_t (&a)[4], Tile<kTileQueries, D>& q, int step) {
    q.LoadOperand(a, 0, step);
  }

  // The lane's four columns of 16 in one of its rows of a result.
  __device__ static void StoreOut(float* row, const float (&low)[4], const float (&high)[4],
                                  int half, float factor) {
    Store<float, 2>(row, FragmentColumn(0), {{low[2 * half] * factor, low[2 * half + 1] * factor}});
    Store<float, 2>(row, FragmentColumn(1),
                    {{high[2 * half] * factor, high[2 * half + 1] * factor}});
  }

  __device__ void Fetch(const Pages& cache, int64_t head, bool is_key, int tokens) {
    const Bf16* const source = static_cast<const Bf16*>(is_key ? cache.keys : cache.values);
    tile.FillFrom(source + head * D, tokens);
  }

  template <typename LoadOperand>
  __device__ void Score(PageScores& scores, LoadOperand q) {
    AddDotProducts<(D > 128 ? 2 : 8)>(scores, tile, q);
  }

  __device__ void AddValues(float (&out)[D / 8][4], PageScores& weights) {
    AddWeightedRows(out, tile, Operand(weights));
  }

  Tile<kPageTokens, D> tile;
};

// Codes widen to bfloat16 in registers. ldmatrix gives a lane four of them in a word, whose even
// and odd bytes make an operand each. So of 16 columns, lane t has 4t and 4t + 2 where bfloat16
// would give it 2t and 2t + 1, and then 4t + 1 and 4t + 3. Queries and results follow that.
template <int D>
struct Fp8Page {
  static constexpr int kDim = D;
  // With its bits moved, a code is a bfloat16 of 2^-120 times its value. This is two of 2^120.
  static constexpr uint32_t kUnit = 0x7B807B80;
  static constexpr int kKeyBytes = Fp8FactorBytes(D, true), kValueBytes = Fp8FactorBytes(D, false);

  // `steps` has one in each half. A step is worth eight of bfloat16's.
  __device__ static uint32_t Odd(uint32_t codes, uint32_t steps) {
    return MultiplyBf16((codes & 0x80008000) | (codes >> 4 & 0x07F007F0), kUnit + 8 * steps);
  }
  __device__ static uint32_t Even(uint32_t codes, uint32_t steps) { return Odd(codes << 8, steps); }

  __device__ static void Write(const Pages& cache, int64_t head, const Bf16* key, const Bf16* value,
                               int queries, Tile<kTileQueries, D>& q) {
    StoreFp8(cache, head, key, value, D, queries,
             [&](int i, int column) { return q.At(i, column / 8); });
  }

  __device__ static void LoadQuery(uint32_t (&a)[4], Tile<kTileQueries, D>& q, int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const void* const chunk = q.At(FragmentRow(half), 2 * step + Lane() % 4 / 2);
      const auto four = static_cast<const Vector<uint32_t, 2>*>(chunk)[Lane() % 2];
      a[half] = (four[0] & 0xFFFF) | four[1] << 16;
      a[2 + half] = four[0] >> 16 | (four[1] & 0xFFFF0000);
    }
  }

  __device__ static void StoreOut(float* row, const float (&even)[4], const float (&odd)[4],
                                  int half, float factor) {
    Store<float, 4>(row, Lane() % 4 * 4,
                    {{even[2 * half] * factor, odd[2 * half] * factor, even[2 * half + 1] * factor,
                      odd[2 * half + 1] * factor}});
  }

  __device__ void Fetch(const Pages& cache, int64_t head, bool is_key, int tokens) {
    const Bf16* const source = static_cast<const Bf16*>(is_key ? cache.keys : cache.values);
    tile.FillFrom(source + head * (D / 2), tokens);
    const int bytes = kPageTokens * Fp8FactorBytes(D, is_key);
#pragma unroll
    for (int first = 0; first < bytes; first += 16 * kWarp) {
      const int own = first + 16 * Lane();
      if (own < bytes) CopyAsync(factors + own, FactorsAt(cache, head, is_key, D) + own, true);
    }
  }

  template <typename LoadOperand>
  __device__ void Score(PageScores& scores, LoadOperand q) {
#pragma unroll
    for (int step = 0; step < D / 32; ++step) {
      uint32_t a[2][4], b[4];
      q(a[0], 2 * step);
      q(a[1], 2 * step + 1);
#pragma unroll
      for (int n = 0; n < kPageTokens / 16; ++n) {
        tile.LoadRows(b, n, step);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int group = 2 * n + i / 2, key = 8 * group + Lane() / 4;
          const uint32_t pair = factors[key * kKeyBytes + 1 + 2 * step + i % 2];
          const uint32_t steps = (pair >> Lane() % 4 / 2 * 4 & 15) * 0x00010001;
          Mma(scores[group], a[i % 2], Even(b[i], steps), Odd(b[i], steps));
        }
      }
    }
    ForEachValue(scores, [&](float& x, int, int key) { x *= Fp8Power(factors[key * kKeyBytes]); });
  }

  __device__ void AddValues(float (&out)[D / 8][4], PageScores& weights) {
    // A slot past the end may keep the power of a job whose values were not finite.
    ForEachValue(weights, [&](float& x, int, int key) {
      x = x == 0 ? 0 : x * Fp8Power(factors[key * kValueBytes]);
    });
#pragma unroll
    for (int step = 0; step < kPageTokens / 16; ++step) {
      uint32_t a[4], b[4];
      Operand(weights)(a, step);
#pragma unroll
      for (int n = 0; n < D / 32; ++n) {
        tile.LoadColumns(b, n, step);
        uint32_t pairs[2];  // Each has the bytes of two keys.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint8_t* const own =
              factors + FragmentColumn(2 * step + half) * kValueBytes + 1 + n;
          pairs[half] = own[0] | own[kValueBytes] << 16;
        }
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const uint32_t low = pairs[0] >> 2 * i & 0x000F000F,
                         high = pairs[1] >> 2 * i & 0x000F000F;
          Mma(out[4 * n + i], a, Even(b[i], low), Even(b[i + 1], high));
          Mma(out[4 * n + i + 1], a, Odd(b[i], low), Odd(b[i + 1], high));
        }
      }
    }
  }

  Tile<kPageTokens, D / 2> tile;
  uint8_t factors[kPageTokens * kKeyBytes];
};

}  // namespace
}  // namespace cohort::kernels::cuda
