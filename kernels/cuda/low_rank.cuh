#pragma once

#include "kernels/cuda/attention_tiles.cuh"
#include "kernels/cuda/elementwise.cuh"

// LoRA's narrow products over many rows, in bfloat16. A warp takes a strip of 16 rows by 32 columns
// at a time, straight into registers: a lane has eight adjacent columns of its two rows. That is
// Mma's left operand with its columns in another order, which the right operand follows.
namespace cohort::kernels::cuda {
namespace {

using Eight = Vector<uint32_t, 4>;  // Of bfloat16.

struct Strip {
  // Half of its columns.
  __device__ void AsOperand(uint32_t (&a)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = rows[i % 2][2 * step + i / 2];
  }

  // The same, turned. The lane's rows of the result are the strip's columns TurnedColumn.
  __device__ void AsTurnedOperand(uint32_t (&a)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = TransposeMatrix(rows[i / 2][2 * step + i % 2]);
  }
  __device__ static int TurnedColumn(int step, int half) {
    return Lane() / 8 * 8 + 4 * step + 2 * half + Lane() / 4 % 2;
  }

  Eight rows[2];
};

__device__ __forceinline__ Eight LoadEight(const void* array, int64_t index, bool is_wanted) {
  Eight x = {};
  if (is_wanted) x = *reinterpret_cast<const Eight*>(static_cast<const Bf16*>(array) + index);
  return x;
}

__device__ __forceinline__ void StoreEight(void* array, int64_t index, const Eight& x) {
  *reinterpret_cast<Eight*>(static_cast<Bf16*>(array) + index) = x;
}

constexpr int kGatedWarps = 8;

// A block takes 16 whole rows, and its warps divide the columns.
template <int kGroups>
__global__ void __launch_bounds__(kGatedWarps* kWarp) GatedLowRankKernel(GatedLowRankCall call) {
  const GateCall& gate = call.gate;
  const int warp = threadIdx.x / kWarp;
  float sums[kGroups][4] = {};
#pragma unroll 2
  for (int first = warp * kStripColumns; first < gate.width; first += kGatedWarps * kStripColumns) {
    const int column = first + Lane() % 4 * 8;
    Strip x, up;
    Eight a[kGroups];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = blockIdx.x * 16 + FragmentRow(half);
      const bool is_wanted = row < gate.tokens && column < gate.width;
      x.rows[half] = LoadEight(gate.gate_up, 2 * row * gate.width + column, is_wanted);
      up.rows[half] = LoadEight(gate.gate_up, (2 * row + 1) * gate.width + column, is_wanted);
    }
#pragma unroll
    for (int n = 0; n < kGroups; ++n) {
      const int rank = 8 * n + Lane() / 4;
      a[n] = LoadEight(call.a, rank * call.a_stride + column,
                       rank < call.ranks && column < gate.width);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Floats<2> out =
            Gated(Unpack(x.rows[half][i]), Unpack(up.rows[half][i]), gate.is_gelu);
        x.rows[half][i] = PackBf16(out[0], out[1]);
      }
      const int64_t row = blockIdx.x * 16 + FragmentRow(half);
      if (row < gate.tokens && column < gate.width)
        StoreEight(gate.out, row * gate.out_stride + column, x.rows[half]);
    }
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      uint32_t left[4];
      x.AsOperand(left, step);
#pragma unroll
      for (int n = 0; n < kGroups; ++n) Mma(sums[n], left, a[n][2 * step], a[n][2 * step + 1]);
    }
  }

  auto* const by_warp = Shared<float[16][8 * kGroups + 1]>();
  ForEachValue(sums, [&](float x, int row, int rank) { by_warp[warp][row][rank] = x; });
  __syncthreads();
  for (int i = threadIdx.x; i < 16 * call.columns; i += blockDim.x) {
    const int row = i / call.columns, rank = i % call.columns;
    float sum = 0;
    for (int part = 0; part < kGatedWarps && rank < call.ranks; ++part)
      sum += by_warp[part][row][rank];
    const int64_t token = blockIdx.x * 16 + row;
    if (token < gate.tokens) Store<Bf16, 1>(call.low_rank, token * gate.out_stride + rank, {{sum}});
  }
}

// The backward pass has one sum along the gradient's rows and one along its columns. A block takes
// a band of rows, and each of its warps two strips' columns, whose B and whose gradient of B stay
// in registers. Blocks leave their parts of both sums to a second kernel, which adds them in order.
template <int kGroups, bool kGated>
class GradientWarp {
 public:
  static constexpr int kWarps = LowRankWarps(8 * kGroups);
  // With kGated the strips are a gate and its up, which are in different runs.
  static constexpr int kRuns = kGated ? 2 : 1;
  using RowSums = Floats<4>[kWarps][kRuns][kGroups][kWarp];

  __device__ explicit GradientWarp(const LowRankGradientCall& call) : call_(call) {
    run_ = call.runs[0];
#pragma unroll
    for (int i = 1; i < kMostGradientRuns && !kGated; ++i) {
      if (i < call.run_count && call.runs[i].first_block <= blockIdx.x) run_ = call.runs[i];
    }
    const int warp = (blockIdx.x - run_.first_block) * kWarps + threadIdx.x / kWarp;
    first_ = warp * 2 / kRuns * kStripColumns;
#pragma unroll
    for (int i = 0; i < 2 * kGroups * 4; ++i) {
      const int strip = i / 4 / kGroups, rank = i / 4 % kGroups * 8 + Lane() / 4;
      const int column = ColumnOf(strip) + Lane() % 4 * 8 + i % 4 * 2;
      uint32_t& pair = b_[strip][i / 4 % kGroups][i % 4] = 0;
      if (rank >= call.rank || column >= run_.outputs) continue;
      const Bf16* const b = static_cast<const Bf16*>(call.b) + RunOf(strip).first_rank + rank +
                            (RunOf(strip).first_output + column) * call.b_stride;
      pair = b[0].bits | uint32_t{b[call.b_stride].bits} << 16;
    }
  }

  // Loads the 16 rows from `first_row`, with zeros from `end` on.
  __device__ void Fetch(int first_row, int end) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = first_row + FragmentRow(half);
#pragma unroll
      for (int strip = 0; strip < 2; ++strip) {
        const int column = ColumnOf(strip) + Lane() % 4 * 8;
        const bool is_wanted = row < end && column < run_.outputs;
        const int64_t index = row * call_.stride + RunOf(strip).first_output + column;
        next_[strip].rows[half] = LoadEight(call_.wide, index, is_wanted);
        if (kGated && strip == 0)
          upstream_.rows[half] = LoadEight(call_.gate.grad, row * run_.outputs + column, is_wanted);
      }
#pragma unroll
      for (int i = 0; i < kRuns * kGroups; ++i) {
        const int rank = i % kGroups * 8 + Lane() % 4 * 2;
        const int64_t index = row * call_.low_rank_stride + RunOf(i / kGroups).first_rank + rank;
        next_low_rank_[i][half] = row < end && rank < call_.rank
                                      ? static_cast<const uint32_t*>(call_.low_rank)[index / 2]
                                      : 0;
      }
    }
  }

  // Takes the rows that were fetched, and fetches the next.
  __device__ void Step(int first_row, int end, RowSums& row_sums) {
    Strip x[2] = {next_[0], next_[1]};
    if (kGated) ThroughGate(first_row, end, x[0], x[1]);
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        uint32_t a[4];
        x[strip].AsTurnedOperand(a, step);
#pragma unroll
        for (int n = 0; n < kGroups; ++n) {
          uint32_t (&pairs)[2] = next_low_rank_[strip % kRuns * kGroups + n];
          if (step == 0 && strip < kRuns) {
            pairs[0] = TransposeMatrix(pairs[0]);
            pairs[1] = TransposeMatrix(pairs[1]);
          }
          Mma(column_sums_[strip][step][n], a, pairs[0], pairs[1]);
        }
      }
    }
    Fetch(first_row + 16, end);
#pragma unroll
    for (int i = 0; i < kRuns * kGroups; ++i) {
      const int run = i / kGroups, n = i % kGroups;
      Floats<4> sums = {};
#pragma unroll
      for (int part = 0; part < 4 / kRuns; ++part) {
        const int strip = run + part / 2, step = part % 2;
        uint32_t a[4];
        x[strip].AsOperand(a, step);
        Mma(sums.values, a, b_[strip][n][2 * step], b_[strip][n][2 * step + 1]);
      }
      row_sums[threadIdx.x / kWarp][run][n][Lane()] = sums;
    }
  }

  // The first warps each add up eight ranks of all warps' RowSums.
  __device__ void WriteRowSums(int first_row, int end, const RowSums& row_sums) const {
    const int run = threadIdx.x / kWarp / kGroups, n = threadIdx.x / kWarp % kGroups;
    if (run >= kRuns || FragmentColumn(n) >= call_.rank) return;
    Floats<4> sums = {};
#pragma unroll 4
    for (int warp = 0; warp < kWarps; ++warp) {
      const Floats<4> part = row_sums[warp][run][n][Lane()];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += part[i];
    }
    const int64_t block = blockIdx.x + run * run_.blocks;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + FragmentRow(half);
      if (row >= end) continue;
      Store<float, 2>(call_.row_parts,
                      (block * call_.tokens + row) * call_.rank + FragmentColumn(n),
                      {{sums[2 * half], sums[2 * half + 1]}});
    }
  }

  __device__ void WriteColumnSums() const {
#pragma unroll
    for (int i = 0; i < 8 * kGroups; ++i) {
      const int strip = i % 2, step = i / 2 % 2, half = i / 4 % 2, n = i / 8;
      const int column = ColumnOf(strip) + Strip::TurnedColumn(step, half);
      if (column >= run_.outputs || FragmentColumn(n) >= call_.rank) continue;
      const int64_t output =
          int64_t{blockIdx.y} * call_.outputs + RunOf(strip).first_output + column;
      const float (&sums)[4] = column_sums_[strip][step][n];
      Store<float, 2>(call_.column_parts, output * call_.rank + FragmentColumn(n),
                      {{sums[2 * half], sums[2 * half + 1]}});
    }
  }

 private:
  __device__ GradientRun RunOf(int strip) const { return kGated ? call_.runs[strip] : run_; }
  // Within its run.
  __device__ int ColumnOf(int strip) const { return first_ + (kGated ? 0 : strip * kStripColumns); }

  // Replaces the gate and the up by their gradients, and stores those.
  __device__ void ThroughGate(int first_row, int end, Strip& gate, Strip& up) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Floats<2> first = Unpack(gate.rows[half][i]), second = Unpack(up.rows[half][i]);
        GateBackward(Unpack(upstream_.rows[half][i]), call_.gate.is_gelu, first, second);
        gate.rows[half][i] = PackBf16(first[0], first[1]);
        up.rows[half][i] = PackBf16(second[0], second[1]);
      }
      const int64_t row = first_row + FragmentRow(half);
      const int column = first_ + Lane() % 4 * 8;
      if (row >= end || column >= run_.outputs) continue;
      const int64_t index = row * call_.gate.out_stride + column;
      StoreEight(call_.gate.out, index, gate.rows[half]);
      StoreEight(call_.gate.out, index + run_.outputs, up.rows[half]);
    }
  }

  const LowRankGradientCall& call_;
  GradientRun run_;
  int first_;
  Eight b_[2][kGroups];
  float column_sums_[2][2][kGroups][4] = {};
  Strip next_[2], upstream_;
  uint32_t next_low_rank_[kRuns * kGroups][2];
};

template <int kGroups, bool kGated>
__global__ void __launch_bounds__(LowRankWarps(8 * kGroups) * kWarp)
    LowRankGradientKernel(LowRankGradientCall call) {
  using Warp = GradientWarp<kGroups, kGated>;
  auto* const row_sums = Shared<typename Warp::RowSums>();
  const int begin = blockIdx.y * call.band_rows, end = min(begin + call.band_rows, call.tokens);
  Warp warp(call);
  warp.Fetch(begin, end);
  // A warp writes to a turn's sums again only after the barrier of the turn between.
  for (int row = begin, turn = 0; row < end; row += 16, turn ^= 1) {
    warp.Step(row, end, row_sums[turn]);
    __syncthreads();
    warp.WriteRowSums(row, end, row_sums[turn]);
  }
  warp.WriteColumnSums();
}

__device__ __forceinline__ Floats<2> SumOfParts(const float* first, int count, int64_t stride) {
  Floats<2> sum = {};
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const Floats<2> part = Load<float, 2>(first, i * stride);
    sum = {{sum[0] + part[0], sum[1] + part[1]}};
  }
  return sum;
}

// A thread adds up two ranks of a token, or in the grid's second row two of an output.
__global__ void __launch_bounds__(kElementwiseThreads)
    LowRankPartsKernel(LowRankGradientCall call) {
  const int64_t index = 2 * (int64_t{blockIdx.x} * blockDim.x + threadIdx.x);
  const int width = blockIdx.y == 0 ? call.columns : call.rank;
  const int64_t row = index / width;
  const int column = index % width;
  if (row >= (blockIdx.y == 0 ? call.tokens : call.outputs)) return;
  Floats<2> total = {};
#pragma unroll
  for (int i = 0; i < kMostGradientRuns; ++i) {
    const GradientRun run = call.runs[i];
    if (i >= call.run_count) break;
    if (blockIdx.y == 0) {
      const int rank = column - run.first_rank;
      if (rank < 0 || rank >= call.rank) continue;
      const int64_t block = int64_t{call.tokens} * call.rank;
      const Floats<2> sum = SumOfParts(
          call.row_parts + run.first_block * block + row * call.rank + rank, run.blocks, block);
      total = {{total[0] + sum[0], total[1] + sum[1]}};
    } else if (row >= run.first_output && row < run.first_output + run.outputs) {
      const Floats<2> sum =
          SumOfParts(call.column_parts + index, call.bands(), int64_t{call.outputs} * call.rank);
      float* const target = run.sum + index - int64_t{run.first_output} * call.rank;
      target[0] += call.scale * sum[0];
      target[1] += call.scale * sum[1];
    }
  }
  if (blockIdx.y == 0) Store<Bf16, 2>(call.out, row * call.out_stride + column, total);
}

void Run(const GatedLowRankCall& call, Stream stream) {
  const int groups = call.ranks <= 16 ? 2 : 4;
  Launch(groups == 2 ? GatedLowRankKernel<2> : GatedLowRankKernel<4>,
         DivideUp(call.gate.tokens, 16), kGatedWarps * kWarp,
         sizeof(float) * kGatedWarps * 16 * (8 * groups + 1), stream, call);
}

template <int kGroups, bool kGated>
void LaunchGradient(const LowRankGradientCall& call, Stream stream) {
  using Warp = GradientWarp<kGroups, kGated>;
  Launch(LowRankGradientKernel<kGroups, kGated>, dim3(call.blocks() / Warp::kRuns, call.bands()),
         Warp::kWarps * kWarp, 2 * sizeof(typename Warp::RowSums), stream, call);
}

void Run(const LowRankGradientCall& call, Stream stream) {
  void (*const launches[2][2])(const LowRankGradientCall&, Stream) = {
      {LaunchGradient<2, false>, LaunchGradient<2, true>},
      {LaunchGradient<4, false>, LaunchGradient<4, true>}};
  launches[call.rank > 16][call.gate.grad != nullptr](call, stream);
  const int64_t values =
      max(int64_t{call.tokens} * call.columns, int64_t{call.outputs} * call.rank);
  Launch(LowRankPartsKernel, dim3(DivideUp(static_cast<int>(values / 2), kElementwiseThreads), 2),
         kElementwiseThreads, 0, stream, call);
}

}  // namespace
}  // namespace cohort::kernels::cuda
