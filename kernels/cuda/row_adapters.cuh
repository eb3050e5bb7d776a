#pragma once

#include "kernels/cuda/common.cuh"

// A block takes a few adjacent rows, which mostly share an adapter, and a span of the outputs. It
// computes the rows' inner products for itself, which spares a second launch.
namespace cohort::kernels::cuda {
namespace {

constexpr int kLowRankThreads = 256;
constexpr int kLowRankRows = 8;
constexpr int kLowRankOutputs = 8;  // For each thread.
constexpr int kLowRankChunk = 64;   // The ranks that are in shared memory at once.

// inner[rank][row] for `count` ranks from `first` on. A warp takes one rank at a time.
template <typename T, int N>
__device__ __forceinline__ void InnerProducts(const LowRankCall& call, const FactorAddress& factors,
                                              int first_row, int rows, int first, int count,
                                              float* inner) {
  const int lane = threadIdx.x % kWarp;
  for (int rank = threadIdx.x / kWarp; rank < count; rank += kLowRankThreads / kWarp) {
    float sums[kLowRankRows] = {};
    for (int column = lane * N; column < call.width; column += kWarp * N) {
      const Floats<N> a = Load<T, N>(factors.a, (first + rank) * factors.a_stride + column);
#pragma unroll
      for (int row = 0; row < kLowRankRows; ++row) {
        if (row >= rows) continue;
        const Floats<N> x = Load<T, N>(call.x, int64_t{first_row + row} * call.x_stride + column);
#pragma unroll
        for (int i = 0; i < N; ++i) sums[row] += a[i] * x[i];
      }
    }
#pragma unroll
    for (int row = 0; row < kLowRankRows; ++row) {
      const float sum = WarpReduce(sums[row], Sum());
      if (lane == 0) inner[rank * kLowRankRows + row] = Rounded<T>(sum);
    }
  }
}

__device__ __forceinline__ int OutputOf(int i) {
  return (blockIdx.y * kLowRankOutputs + i) * kLowRankThreads + threadIdx.x;
}

// Adds those inner products times B, of which a thread reads N ranks at a time.
template <typename T, int N>
__device__ __forceinline__ void AddOutputs(const LowRankCall& call, const FactorAddress& factors,
                                           int first, int count, const float* inner,
                                           float (&sums)[kLowRankOutputs][kLowRankRows]) {
  for (int rank = 0; rank < count; rank += N) {
#pragma unroll
    for (int i = 0; i < kLowRankOutputs; ++i) {
      if (OutputOf(i) >= call.outputs) continue;
      const Floats<N> b = Load<T, N>(factors.b, OutputOf(i) * factors.b_stride + first + rank);
#pragma unroll
      for (int j = 0; j < N * kLowRankRows; ++j)
        sums[i][j % kLowRankRows] += b[j / kLowRankRows] * inner[rank * kLowRankRows + j];
    }
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kLowRankThreads, 1) LowRankKernel(LowRankCall call) {
  float* const inner = Shared<float>();
  const int tile = blockIdx.x * kLowRankRows;
  const int last = min(tile + kLowRankRows, call.rows);
  for (int begin = tile, end = tile; begin < last; begin = end) {
    const int adapter = call.adapters[begin];
    while (end < last && call.adapters[end] == adapter) ++end;
    const FactorAddress factors = adapter < 0 ? FactorAddress{} : call.table[adapter];
    const int ranks = static_cast<int>(factors.ranks);
    float sums[kLowRankOutputs][kLowRankRows] = {};
    for (int first = 0; first < ranks; first += kLowRankChunk) {
      const int count = min(kLowRankChunk, ranks - first);
      InnerProducts<T, N>(call, factors, begin, end - begin, first, count, inner);
      __syncthreads();
      const bool is_wide =
          (reinterpret_cast<uintptr_t>(factors.b) / sizeof(T) | factors.b_stride | ranks) % N == 0;
      is_wide ? AddOutputs<T, N>(call, factors, first, count, inner, sums)
              : AddOutputs<T, 1>(call, factors, first, count, inner, sums);
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kLowRankOutputs; ++i) {
      const int output = OutputOf(i);
#pragma unroll
      for (int row = 0; row < kLowRankRows; ++row) {
        if (output < call.outputs && begin + row < end)
          Store<T, 1>(call.out, int64_t{begin + row} * call.outputs + output, {{sums[i][row]}});
      }
    }
  }
}

void Run(const LowRankCall& call, Stream stream) {
  const dim3 blocks(DivideUp(call.rows, kLowRankRows),
                    DivideUp(call.outputs, kLowRankThreads * kLowRankOutputs));
  WithVectors(call.is_bf16, call.width | call.x_stride, AreAligned(call.x),
              [&]<typename T, int N>() {
                Launch(LowRankKernel<T, N>, blocks, kLowRankThreads,
                       kLowRankChunk * kLowRankRows * sizeof(float), stream, call);
              });
}

}  // namespace
}  // namespace cohort::kernels::cuda
