#pragma once

#include "kernels/cuda/product.cuh"

// Products of many rows with their experts' matrices, quantised or not, in one launch. A block
// takes 128 rows of one expert and 128 columns of the result, and a warp 32 by 64 of those. The
// weights pass through registers, where their codes are read, one step ahead of their use.
namespace cohort::kernels::cuda {
namespace {

constexpr int kGroupedThreads = 256;
constexpr int kGroupedRows = 128;
constexpr int kSquare = kProductStep;  // The side of a warp's part of the weights in a step.

struct GroupedStage {
  Tile<kGroupedRows, kSquare> x;
  Tile<kSquare, kSquare> weights[2];
};

// The host does not know how the rows fall, so the grid has a spare tile for each expert.
struct GroupedTile {
  __device__ explicit GroupedTile(const ProductCall& call) {
    for (int tile = blockIdx.y, begin = 0; expert < call.experts; begin = call.ends[expert++]) {
      const int tiles = DivideUp(call.ends[expert] - begin, kGroupedRows);
      if (tile < tiles) {
        first = begin + tile * kGroupedRows;
        rows = min(call.ends[expert] - first, kGroupedRows);
        return;
      }
      tile -= tiles;
    }
  }

  int expert = 0, first = 0, rows = 0;
};

// With kBackward, x has the matrices' outputs and the result their width.
template <int kBits, bool kBackward>
__global__ void __launch_bounds__(kGroupedThreads) GroupedProductKernel(GroupedCall grouped) {
  const ProductCall& call = grouped.product;
  const GroupedTile tile(call);
  if (tile.rows == 0) return;
  GroupedStage* const stages = Shared<GroupedStage>();
  float* const table = reinterpret_cast<float*>(stages + 2);
  LoadTable<kBits>(call, table);
  const int inner = kBackward ? call.outputs : call.width;
  const int columns = kBackward ? call.width : call.outputs;
  const int first_column = blockIdx.x * 2 * kSquare;

  // A thread moves sixteen weights of each square.
  const int piece_row = threadIdx.x / 4, piece = threadIdx.x % 4;
  Codes<kBits> codes[2];
  // And it copies a piece of four rows of x.
  constexpr int kRowsAtOnce = kGroupedThreads * 8 / kSquare;
  const Bf16* inputs[kGroupedRows / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < kGroupedRows / kRowsAtOnce; ++i) {
    const int row = min(i * kRowsAtOnce + static_cast<int>(threadIdx.x) / 8, tile.rows - 1);
    inputs[i] = InputOf<Bf16>(call, InputRow(call, tile.first + row));
  }
  const auto fetch = [&](GroupedStage& stage, int step) {
#pragma unroll
    for (int i = 0; i < kGroupedRows / kRowsAtOnce; ++i) {
      const int row = i * kRowsAtOnce + threadIdx.x / 8, chunk = threadIdx.x % 8;
      CopyAsync(stage.x.At(row, chunk), inputs[i] + step + 8 * chunk, row < tile.rows);
    }
    CommitCopies();
#pragma unroll
    for (int square = 0; square < 2; ++square) {
      const int column = min(first_column + square * kSquare, columns - kSquare);
      codes[square].Read(
          call, int64_t{tile.expert} * call.outputs + (kBackward ? step : column) + piece_row,
          (kBackward ? column : step) + 16 * piece);
    }
  };
  fetch(stages[0], 0);
  __syncthreads();  // For the table.

  const int warp = threadIdx.x / kWarp, own_row = warp / 2 * 32, own_square = warp % 2;
  float sums[2][kSquare / 8][4] = {};
  for (int step = 0, turn = 0; step < inner; step += kSquare, turn ^= 1) {
    GroupedStage& stage = stages[turn];
#pragma unroll
    for (int square = 0; square < 2; ++square) {
      const Pairs pairs = codes[square].Weights(table);
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        *static_cast<Vector<uint32_t, 4>*>(stage.weights[square].At(
            piece_row, 2 * piece + i / 4)) = {{pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]}};
      }
    }
    WaitForCopies<0>();
    __syncthreads();  // This stage is whole, and all warps are done with the other.
    if (step + kSquare < inner) fetch(stages[turn ^ 1], step + kSquare);
    if (own_row >= tile.rows) continue;
#pragma unroll
    for (int k = 0; k < kSquare / 16; ++k) {
      uint32_t a[2][4], b[4];
      stage.x.LoadOperand(a[0], own_row, k);
      stage.x.LoadOperand(a[1], own_row + 16, k);
#pragma unroll
      for (int n = 0; n < kSquare / 16; ++n) {
        kBackward ? stage.weights[own_square].LoadColumns(b, n, k)
                  : stage.weights[own_square].LoadRows(b, n, k);
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          Mma(sums[m][2 * n], a[m], b[0], b[1]);
          Mma(sums[m][2 * n + 1], a[m], b[2], b[3]);
        }
      }
    }
  }

  const int column = first_column + own_square * kSquare;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = own_row + 16 * (i / 2) + FragmentRow(i % 2);
    if (row >= tile.rows || column >= columns) continue;
    StoreRow<Bf16>(call.out, int64_t{tile.first + row} * call.out_stride + column, sums[i / 2],
                   i % 2, 1);
  }
}

void Run(const GroupedCall& grouped, Stream stream) {
  const ProductCall& call = grouped.product;
  void (*const kernels[3][2])(GroupedCall) = {
      {GroupedProductKernel<0, false>, GroupedProductKernel<0, true>},
      {GroupedProductKernel<4, false>, GroupedProductKernel<4, true>},
      {GroupedProductKernel<8, false>, GroupedProductKernel<8, true>}};
  const dim3 blocks(DivideUp(grouped.backward ? call.width : call.outputs, 2 * kSquare),
                    call.rows / kGroupedRows + call.experts);
  Launch(kernels[call.bits / 4][grouped.backward], blocks, kGroupedThreads,
         2 * sizeof(GroupedStage) + kMostCodes * sizeof(float), stream, grouped);
}

}  // namespace
}  // namespace cohort::kernels::cuda
