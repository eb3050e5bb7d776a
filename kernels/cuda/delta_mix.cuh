#pragma once

#include "kernels/cuda/delta_step.cuh"

// DeltaNet's convolution, its SiLU and the lengths of q and k, over a slab. A block takes one head
// of one chunk, and a thread slides down kMixRows rows of eight channels.
namespace cohort::kernels::cuda {
namespace {

constexpr int kHeadLanes = kFusedDeltaDim / 8;
constexpr int kMixRows = 16;
constexpr int kMixThreads = kDeltaChunk / kMixRows * kHeadLanes;
constexpr int kChunkValues = kDeltaChunk * kFusedDeltaDim;

__device__ __forceinline__ float Dot(const Floats<8>& a, const Floats<8>& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) sum += a[i] * b[i];
  return sum;
}

// Over a head's row. The whole warp calls it.
__device__ __forceinline__ float HeadDot(const Floats<8>& a, const Floats<8>& b) {
  return WarpReduce(Dot(a, b), Sum(), kHeadLanes);
}

__device__ __forceinline__ float SiluSlope(float x, float logistic) {
  return logistic * (1 + x * (1 - logistic));
}

// The last kFusedDeltaHistory + 1 rows of something, the newest last.
struct RowWindow {
  __device__ void Push(const Floats<8>& row) {
#pragma unroll
    for (int i = 0; i < kFusedDeltaHistory; ++i) rows[i] = rows[i + 1];
    rows[kFusedDeltaHistory] = row;
  }

  template <bool kReversed>
  __device__ Floats<8> Weigh(const RowWindow& weights) const {
    Floats<8> sum = {};
#pragma unroll
    for (int row = 0; row <= kFusedDeltaHistory; ++row) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        sum[i] += rows[row][i] * weights.rows[kReversed ? kFusedDeltaHistory - row : row][i];
    }
    return sum;
  }

  Floats<8> rows[kFusedDeltaHistory + 1] = {};
};

// Rows are counted from the chunk's first.
struct Convolver {
  __device__ explicit Convolver(const DeltaSlabCall& call)
      : call(call),
        chunk(call.table[blockIdx.x]),
        first(threadIdx.x / kHeadLanes * kMixRows),
        column(threadIdx.x % kHeadLanes * 8),
        channel(blockIdx.y * kFusedDeltaDim + column),
        is_value(static_cast<int>(blockIdx.y) >= 2 * call.key_heads),
        is_query(static_cast<int>(blockIdx.y) < call.key_heads) {
#pragma unroll
    for (int i = 0; i <= kFusedDeltaHistory; ++i)
      weights.rows[i] = Load<float, 8>(call.convolution, i * call.channels + channel);
#pragma unroll
    for (int i = 0; i < kFusedDeltaHistory; ++i) {
      inputs.Push(starts_run() ? Load<float, 8>(call.tails, Tail(i))
                               : Input(first - kFusedDeltaHistory + i));
    }
    next = Input(first);
  }

  __device__ bool starts_run() const { return chunk.before + first == 0; }

  __device__ int64_t Tail(int64_t index) const {
    return (chunk.run * kFusedDeltaHistory + index) * call.channels + channel;
  }

  __device__ Floats<8> Input(int row) const {
    if (row >= chunk.rest) return {};
    return Load<Bf16, 8>(call.joined, (chunk.row + row) * call.columns + channel);
  }

  // For each row in turn. Its input was loaded a row early.
  __device__ Floats<8> Convolve(int row) {
    inputs.Push(next);
    next = Input(row + 1);
    return inputs.Weigh<false>(weights);
  }

  __device__ float Length() const { return is_query ? rsqrtf(kFusedDeltaDim) : 1; }

  const DeltaSlabCall& call;
  const DeltaChunk chunk;
  const int first, column, channel;
  const bool is_value, is_query;
  RowWindow weights, inputs;
  Floats<8> next;
};

__global__ void __launch_bounds__(kMixThreads) DeltaMixKernel(DeltaSlabCall call) {
  Convolver source(call);
  const int64_t tile = int64_t{blockIdx.x} * call.channels + blockIdx.y * kFusedDeltaDim;
#pragma unroll 4
  for (int row = source.first; row < source.first + kMixRows; ++row) {
    Floats<8> x = source.Convolve(row);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = row < source.chunk.rest ? x[i] * Logistic(x[i]) : 0;
    if (!source.is_value) {
      const float scale = rsqrtf(HeadDot(x, x) + kDeltaKeyEpsilon) * source.Length();
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] *= scale;
    }
    Store<Bf16, 8>(call.mixed, tile * kDeltaChunk + row * kFusedDeltaDim + source.column, x);
    if (call.next_tails == nullptr || row + 1 != source.chunk.rest) continue;
#pragma unroll
    for (int i = 0; i < kFusedDeltaHistory; ++i)
      Store<float, 8>(call.next_tails, source.Tail(i), source.inputs.rows[i + 1]);
  }
}

// That of a query or a key is the sum over the value heads that read it.
__device__ __forceinline__ Floats<8> MixedGradient(const Convolver& source, int row) {
  const DeltaSlabCall& call = source.call;
  const int sharing = source.is_value ? 1 : call.value_heads / call.key_heads;
  const int head = source.is_value ? blockIdx.y - 2 * call.key_heads : blockIdx.y % call.key_heads;
  const void* const all = source.is_value   ? call.grad_values
                          : source.is_query ? call.grad_queries
                                            : call.grad_keys;
  const int64_t tile = int64_t{blockIdx.x + row / kDeltaChunk} * call.value_heads + head * sharing;
  const int within = row % kDeltaChunk * kFusedDeltaDim + source.column;
  Floats<8> sum = {};
  for (int other = 0; other < sharing && row < source.chunk.rest; ++other) {
    const Floats<8> part = Load<Bf16, 8>(all, (tile + other) * kChunkValues + within);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += part[i];
  }
  return sum;
}

// An input also feeds the rows after it, so a thread goes on into its neighbour's.
__global__ void __launch_bounds__(kMixThreads) DeltaMixBackwardKernel(DeltaSlabCall call) {
  Convolver source(call);
  const int64_t rest = source.chunk.rest;
  RowWindow gradients;
  for (int row = source.first; row < source.first + kMixRows + kFusedDeltaHistory; ++row) {
    Floats<8> grad = MixedGradient(source, row), slope;
    Floats<8> x = source.Convolve(row);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float logistic = Logistic(x[i]);
      slope[i] = SiluSlope(x[i], logistic);
      x[i] *= logistic;
    }
    float scale = 1, pull = 0;
    if (!source.is_value) {
      const float inverse = rsqrtf(HeadDot(x, x) + kDeltaKeyEpsilon);
      scale = inverse * source.Length();
      pull = HeadDot(x, grad) * inverse * inverse;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) grad[i] = (grad[i] - x[i] * pull) * scale * slope[i];
    gradients.Push(grad);

    const int input = row - kFusedDeltaHistory;
    if ((input < source.first && !source.starts_run()) || input >= rest) continue;
    Floats<8> sum = gradients.Weigh<true>(source.weights);
    if (row >= rest) {
      const Floats<8> later = Load<float, 8>(call.grad_next_tails, source.Tail(row - rest));
#pragma unroll
      for (int i = 0; i < 8; ++i) sum[i] += later[i];
    }
    if (input < 0) {
      Store<float, 8>(call.grad_tails, source.Tail(row), sum);
    } else {
      Store<Bf16, 8>(call.out, (source.chunk.row + input) * call.out_stride + source.channel, sum);
    }
  }
}

}  // namespace
}  // namespace cohort::kernels::cuda
