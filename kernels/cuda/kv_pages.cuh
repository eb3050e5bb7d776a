#pragma once

#include "kernels/cuda/attention_tiles.cuh"
#include "kernels/fp8.h"

// Writing tokens to the cache, and reading its pages for tensor cores.
namespace cohort::kernels::cuda {
namespace {

// Counts a cache's heads of single tokens.
__device__ __forceinline__ int64_t HeadAt(int64_t slot, int kv_heads, int kv_head) {
  return (slot / kPageTokens * kv_heads + kv_head) * kPageTokens + slot % kPageTokens;
}

// A whole warp stores one token's key or value of one head.
template <typename T>
__device__ __forceinline__ void StoreFp8(const Pages& cache, int64_t head, bool is_key,
                                         const void* source, int dim) {
  uint32_t largest = 0;
  for (int column = Lane() * kFp8Block; column < dim; column += kWarp * kFp8Block) {
    const Floats<kFp8Block> x = Load<T, kFp8Block>(source, column);
#pragma unroll
    for (int i = 0; i < kFp8Block; ++i) largest = max(largest, MagnitudeOf(x[i]));
  }
  largest = WarpReduce(largest, [](uint32_t a, uint32_t b) { return max(a, b); });
  const float scale = Rounded<Bf16>(Fp8Scale(largest));
  if (Lane() == 0) Store<Bf16, 1>(cache.scales, 2 * head + !is_key, {{scale}});
  auto* const codes = static_cast<uint64_t*>(is_key ? cache.keys : cache.values);
  for (int first = 0; first < dim; first += kWarp * kFp8Block) {
    const int column = first + Lane() * kFp8Block;
    Floats<kFp8Block> x = Load<T, kFp8Block>(source, min(column, dim - kFp8Block));
#pragma unroll
    for (int i = 0; i < kFp8Block; ++i) x[i] /= scale;
    const int step = is_key ? BestFp8Step(x.values) : 0;
    const int pair = step | __shfl_xor_sync(kAllLanes, step, 1) << 4;
    if (column >= dim) continue;
    codes[(head * dim + column) / kFp8Block] = Fp8Codes(x.values, step);
    if (is_key && Lane() % 2 == 0)
      cache.steps[(head * dim + column) / kFp8ValuesPerStepByte] = pair;
  }
}

template <typename T>
__device__ __forceinline__ float ReadCached(const Pages& cache, int64_t head, bool is_key, int dim,
                                            int column) {
  const void* const data = is_key ? cache.keys : cache.values;
  if (cache.scales == nullptr) return Load<T, 1>(data, head * dim + column)[0];
  const float factor =
      is_key ? Fp8FactorAt(cache.steps + head * dim / kFp8ValuesPerStepByte, column) : 1;
  return Fp8Value(static_cast<const uint8_t*>(data)[head * dim + column]) * factor *
         Load<Bf16, 1>(cache.scales, 2 * head + !is_key)[0];
}

// A block is two warps, for one token's key and value of one head.
template <typename T>
__global__ void __launch_bounds__(2 * kWarp) StoreFp8Kernel(StoreFp8Call call) {
  const bool is_key = threadIdx.x < kWarp;
  const int64_t source = (int64_t{blockIdx.x} * call.kv_heads + blockIdx.y) * call.head_dim;
  StoreFp8<T>(call.cache, HeadAt(call.slots[blockIdx.x], call.kv_heads, blockIdx.y), is_key,
              static_cast<const T*>(is_key ? call.k : call.v) + source, call.head_dim);
}

void Run(const StoreFp8Call& call, Stream stream) {
  Launch(call.is_bf16 ? StoreFp8Kernel<Bf16> : StoreFp8Kernel<float>,
         dim3(call.tokens, call.kv_heads), 2 * kWarp, 0, stream, call);
}

using PageScores = float[kPageTokens / 8][4];

// One head's keys or values of a page in shared memory, which one warp fetches and uses. `head` is
// that of its first token.
template <int D>
struct PlainPage {
  static constexpr int kDim = D;
  struct Scales {};

  __device__ static void Write(const Pages& cache, int64_t head, bool is_key, const Bf16* source) {
    using Bytes = Vector<uint32_t, 4>;
    if (Lane() >= D / 8) return;
    static_cast<Bytes*>(is_key ? cache.keys : cache.values)[head * D / 8 + Lane()] =
        reinterpret_cast<const Bytes*>(source)[Lane()];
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
  __device__ Scales Score(PageScores& scores, LoadOperand q) {
    AddDotProducts<(D > 128 ? 2 : 8)>(scores, tile, q);
    return {};
  }

  __device__ void AddValues(float (&out)[D / 8][4], PageScores& weights, Scales) {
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
  static constexpr uint32_t kUnit = 0x7B807B80, kUnitStep = 0x00080008;
  using Scales = Vector<uint32_t, kPageTokens / 4>;  // Those of the lane's columns of the scores.

  __device__ static uint32_t Odd(uint32_t codes, uint32_t unit = kUnit) {
    return MultiplyBf16((codes & 0x80008000) | (codes >> 4 & 0x07F007F0), unit);
  }
  __device__ static uint32_t Even(uint32_t codes, uint32_t unit = kUnit) {
    return Odd(codes << 8, unit);
  }

  __device__ static void Write(const Pages& cache, int64_t head, bool is_key, const Bf16* source) {
    StoreFp8<Bf16>(cache, head, is_key, source, D);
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
    if (!is_key) return;
    if (Lane() < sizeof(scales) / 16)
      CopyAsync(&scales[4 * Lane()], static_cast<uint32_t*>(cache.scales) + head + 4 * Lane(),
                true);
    if (Lane() < sizeof(steps) / 16)
      CopyAsync(&steps[16 * Lane()], cache.steps + head * kStepBytes + 16 * Lane(), true);
  }

  template <typename LoadOperand>
  __device__ Scales Score(PageScores& scores, LoadOperand q) {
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
          const uint32_t pair = steps[key * kStepBytes + 2 * step + i % 2];
          const uint32_t unit = kUnit + (pair >> Lane() % 4 / 2 * 4 & 15) * kUnitStep;
          Mma(scores[group], a[i % 2], Even(b[i], unit), Odd(b[i], unit));
        }
      }
    }
    Scales own;
#pragma unroll
    for (int i = 0; i < kPageTokens / 4; ++i) {
      own[i] = scales[FragmentColumn(i / 2) + i % 2];
      scores[i / 2][i % 2] *= Unpack(own[i])[0];
      scores[i / 2][2 + i % 2] *= Unpack(own[i])[0];
    }
    return own;
  }

  __device__ void AddValues(float (&out)[D / 8][4], PageScores& weights, const Scales& own) {
#pragma unroll
    for (int i = 0; i < kPageTokens / 2; ++i) {
      // A slot past the end may keep the scale of a job whose values were not finite.
      float& weight = weights[i / 4][i % 4];
      weight = weight == 0 ? 0 : weight * Unpack(own[i / 4 * 2 + i % 2])[1];
    }
#pragma unroll
    for (int step = 0; step < kPageTokens / 16; ++step) {
      uint32_t a[4], b[4];
      Operand(weights)(a, step);
#pragma unroll
      for (int n = 0; n < D / 32; ++n) {
        tile.LoadColumns(b, n, step);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          Mma(out[4 * n + i], a, Even(b[i]), Even(b[i + 1]));
          Mma(out[4 * n + i + 1], a, Odd(b[i]), Odd(b[i + 1]));
        }
      }
    }
  }

  static constexpr int kStepBytes = D / kFp8ValuesPerStepByte;

  Tile<kPageTokens, D / 2> tile;
  uint32_t scales[kPageTokens];  // These come with the keys.
  uint8_t steps[kPageTokens * kStepBytes];
};

}  // namespace
}  // namespace cohort::kernels::cuda
