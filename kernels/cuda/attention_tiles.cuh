#pragma once

#include "kernels/cuda/common.cuh"

// The parts that the tensor-core attention kernels share. A warp works on 16 rows. Of each 8
// columns of a float32 result, a lane holds four values: c[2 * h + i] is in row lane / 4 + 8 * h
// and column 2 * (lane % 4) + i. So four neighbouring lanes hold two rows between them.
namespace cohort::kernels::cuda {
namespace {

__device__ __forceinline__ int Lane() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int FragmentRow(int half) { return Lane() / 4 + 8 * half; }
__device__ __forceinline__ int FragmentColumn(int group) { return 8 * group + 2 * (Lane() % 4); }

// Calls launch<D>() for a head size that FitsTensorCores.
template <typename Launcher>
void WithHeadDim(int head_dim, Launcher launch) {
  if (head_dim == 32) launch.template operator()<32>();
  if (head_dim == 64) launch.template operator()<64>();
  if (head_dim == 128) launch.template operator()<128>();
  if (head_dim == 256) launch.template operator()<256>();
}

// [kRows, D] bfloat16 in shared memory, in chunks of 16 bytes. Each row's chunks are permuted, so
// that the eight rows that ldmatrix reads at once lie in different banks.
template <int kRows, int D>
struct Tile {
  static constexpr int kChunks = D / 8;

  __device__ void* At(int row, int chunk) {
    return &chunks[row][chunk ^ (kChunks >= 8 ? row % 8 : row * kChunks / 8 % kChunks)];
  }

  // Starts to copy source(row) into each of the first `rows` rows, at least one, and zeros into the
  // others. All kThreads threads of the block call it.
  template <int kThreads, typename Source>
  __device__ void Fill(int rows, Source source) {
    static_assert(kThreads % kChunks == 0 && kRows * kChunks % kThreads == 0);
    const int chunk = threadIdx.x % kChunks;
#pragma unroll
    for (int step = 0; step < kRows * kChunks / kThreads; ++step) {
      const int row = step * (kThreads / kChunks) + threadIdx.x / kChunks;
      CopyAsync(At(row, chunk), source(min(row, rows - 1)) + 8 * chunk, row < rows);
    }
  }

  // The same by one warp, from kRows whole rows that lie together.
  __device__ void FillFrom(const Bf16* source, int rows) {
#pragma unroll
    for (int first = 0; first < kRows * kChunks; first += kWarp) {
      const int row = first / kChunks + Lane() / kChunks;
      CopyAsync(At(row, Lane() % kChunks), source + 8 * (first + Lane()), row < rows);
    }
  }

  // The rows from `first` and the columns from 16 * step, as Mma's left operand.
  __device__ void LoadOperand(uint32_t (&a)[4], int first, int step) {
    LoadMatrices(a, At(first + Lane() % 16, 2 * step + Lane() / 16));
  }

  // Two of Mma's right operands, for the columns from 16 * n of a result and the terms from
  // 16 * step of its sums. Each of those columns is a row of the tile, or else a column.
  __device__ void LoadRows(uint32_t (&b)[4], int n, int step) {
    LoadMatrices(b, At(16 * n + Lane() % 8 + Lane() / 16 * 8, 2 * step + Lane() / 8 % 2));
  }
  __device__ void LoadColumns(uint32_t (&b)[4], int n, int step) {
    LoadMatricesTransposed(b, At(16 * step + Lane() % 16, 2 * n + Lane() / 16));
  }

  // LoadOperand for any step, as the products below take it.
  __device__ auto Rows(int first) {
    return [this, first](uint32_t (&a)[4], int step) { LoadOperand(a, first, step); };
  }

  Vector<uint32_t, 4> chunks[kRows][kChunks];
};

// Calls visit(value, row, column) for the lane's share of a result.
template <int kGroups, typename Visit>
__device__ __forceinline__ void ForEachValue(float (&x)[kGroups][4], Visit visit) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      visit(x[group][i], FragmentRow(i / 2), FragmentColumn(group) + i % 2);
  }
}

// A result, rounded to bfloat16, as the left side of another product. Two groups of its columns
// side by side have the layout of one operand.
template <int kGroups>
__device__ __forceinline__ auto Operand(const float (&x)[kGroups][4]) {
  return [&x](uint32_t (&a)[4], int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[i] = PackBf16(x[2 * step + i / 2][i % 2 * 2], x[2 * step + i / 2][i % 2 * 2 + 1]);
  };
}

// out: [16, N] += a: [16, D] times the transposed tile. load(operand, step) gives 16 columns of a.
// Where a is in shared memory, a low kUnroll keeps the compiler from loading so far ahead that it
// spills.
template <int kUnroll = 16, int N, int D, typename LoadOperand>
__device__ __forceinline__ void AddDotProducts(float (&out)[N / 8][4], Tile<N, D>& tile,
                                               LoadOperand load) {
#pragma unroll kUnroll
  for (int step = 0; step < D / 16; ++step) {
    uint32_t a[4];
    load(a, step);
#pragma unroll
    for (int n = 0; n < N / 16; ++n) {
      uint32_t b[4];
      tile.LoadRows(b, n, step);
      Mma(out[2 * n], a, b[0], b[1]);
      Mma(out[2 * n + 1], a, b[2], b[3]);
    }
  }
}

// out: [16, D] += a: [16, N] times the tile.
template <int kUnroll = 16, int N, int D, typename LoadOperand>
__device__ __forceinline__ void AddWeightedRows(float (&out)[D / 8][4], Tile<N, D>& tile,
                                                LoadOperand load) {
#pragma unroll kUnroll
  for (int step = 0; step < N / 16; ++step) {
    uint32_t a[4];
    load(a, step);
#pragma unroll
    for (int n = 0; n < D / 16; ++n) {
      uint32_t b[4];
      tile.LoadColumns(b, n, step);
      Mma(out[2 * n], a, b[0], b[1]);
      Mma(out[2 * n + 1], a, b[2], b[3]);
    }
  }
}

// Writes one of the lane's two rows of x, times `factor`, to array[index] onward.
template <typename T, int kGroups>
__device__ __forceinline__ void StoreRow(void* array, int64_t index, const float (&x)[kGroups][4],
                                         int half, float factor) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    Store<T, 2>(array, index + FragmentColumn(group),
                {{x[group][2 * half] * factor, x[group][2 * half + 1] * factor}});
  }
}

// Turns dot products into scores, in base 2.
class Scorer {
 public:
  __device__ explicit Scorer(const ScoreRule& rule)
      : is_capped_(rule.softcap > 0),
        inner_(is_capped_ ? 2 * kLog2E * rule.scale / rule.softcap : 0),
        outer_(kLog2E * (is_capped_ ? rule.softcap : rule.scale)) {}

  // Calls capped(group, i, the soft-cap's derivative) only where there is a cap, under
  // one branch for all values.
  template <int kGroups, typename Capped>
  __device__ void Apply(float (&products)[kGroups][4], Capped capped) const {
    if (is_capped_) {
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        // The hardware's tanh is too coarse to be multiplied by a cap of 50.
        float& x = products[i / 4][i % 4];
        x = 1 - __fdividef(2, Exp2(x * inner_) + 1);
        capped(i / 4, i % 4, 1 - x * x);
      }
    }
    ForEachValue(products, [&](float& x, int, int) { x *= outer_; });
  }

  template <int kGroups>
  __device__ void Apply(float (&products)[kGroups][4]) const {
    Apply(products, [](int, int, float) {});
  }

 private:
  const bool is_capped_;
  const float inner_, outer_;
};

// Attention's result for 16 queries over the keys so far.
template <int D>
struct RunningAttention {
  // Replaces the scores, which are -infinity where masked, by weights, and rescales `out` for them.
  template <int kGroups>
  __device__ void Weigh(float (&scores)[kGroups][4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float new_top = top[half];
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        new_top = fmaxf(new_top, fmaxf(scores[g][2 * half], scores[g][2 * half + 1]));
      }
      new_top = WarpReduce(new_top, Max(), 4);
      const float shift = new_top == -INFINITY ? 0 : new_top;
      const float decay = Exp2(top[half] - shift);
      top[half] = new_top;
      sum[half] *= decay;
#pragma unroll
      for (int i = 2 * half; i < 2 * half + 2; ++i) {
#pragma unroll
        for (int g = 0; g < kGroups; ++g) sum[half] += scores[g][i] = Exp2(scores[g][i] - shift);
#pragma unroll
        for (int g = 0; g < D / 8; ++g) out[g][i] *= decay;
      }
    }
  }

  struct Finished {
    float factor;  // Normalises the row of `out`.
    float lse;     // In base 2. -infinity if the query saw no key.
  };

  // The whole warp calls it.
  __device__ Finished Finish(int half) const {
    const float total = WarpReduce(sum[half], Sum(), 4);
    return {total == 0 ? 0 : 1 / total, top[half] + log2f(total)};
  }

  float out[D / 8][4] = {};
  float top[2] = {-INFINITY, -INFINITY};
  float sum[2] = {};  // This lane's share.
};

}  // namespace
}  // namespace cohort::kernels::cuda
