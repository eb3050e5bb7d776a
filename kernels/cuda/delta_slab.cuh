#pragma once

#include "kernels/cuda/delta_scan.cuh"

// The gradients of DeltaNet's queries, keys and gates, which need only their own chunk and the
// state at its ends. A warp takes sixteen rows.
//
// A decay scales each term that joins a later row to an earlier one. So the gradient of a row's sum
// of log-decays is q and k times their gradients as the later row, less k times its gradient as the
// earlier. That of beta is the dot product of the write and the value's gradient, over beta
// squared.
namespace cohort::kernels::cuda {
namespace {

struct GradientMemory {
  char reduction[kReduceBytes];
  union {  // In turn: the first state, the last one's gradient, and the queries.
    Tile<kFusedDeltaDim, kFusedDeltaDim> state;
    ChunkTile q;
  };
  ChunkTile k, writes, grad_reads, grad_values;
  Gates gates;
  float grad_sums[kDeltaChunk];
};

// Of x and an operand of the same shape, for the lane's two rows.
template <typename LoadOperand>
__device__ __forceinline__ Floats<2> RowDots(const ByKey& x, LoadOperand load) {
  Floats<2> sums = {};
#pragma unroll
  for (int step = 0; step < kFusedDeltaDim / 16; ++step) {
    uint32_t a[4];
    load(a, step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Floats<2> pair = Unpack(a[i]);
      const float (&group)[4] = x[2 * step + i / 2];
      sums[i % 2] += group[i % 2 * 2] * pair[0] + group[i % 2 * 2 + 1] * pair[1];
    }
  }
  return {{WarpReduce(sums[0], Sum(), 4), WarpReduce(sums[1], Sum(), 4)}};
}

// The gradient of what reads the state at the warp's rows, from that of the result. `own(x, row)`
// is the share of the row's own write, which would be x if it were read.
template <typename Own>
__device__ __forceinline__ void ReaderGradient(GradientMemory& shared, ChunkTile& grad, ByKey& out,
                                               Own own) {
  const int first = FirstOfWarp();
  AddWeightedRows<2>(out, shared.state, grad.Rows(first));
  ForEachValue(out, [&](float& x, int i, int) { x *= shared.gates.FromStart(first + i); });
  ByRow pairs = {};
  AddDotProducts<2>(pairs, shared.writes, grad.Rows(first));
  ForEachValue(pairs, [&](float& x, int i, int j) {
    x = j == first + i ? own(x, j) : x * shared.gates.Between(first + i, j);
  });
  AddWeightedRows(out, shared.k, Operand(pairs));
}

__global__ void __launch_bounds__(kChunkThreads) DeltaGradientKernel(DeltaSlabCall call) {
  GradientMemory& shared = *Shared<GradientMemory>();
  const Gates& gates = shared.gates;
  const ChunkHead head(call, blockIdx.x);
  const DeltaChunk chunk = call.table[blockIdx.x];
  const int first = FirstOfWarp();
  const Bf16* const state = head.In(call.states, kStateValues);
  const Bf16* const grad_state = head.In(call.grad_states, kStateValues);
  Fetch<kChunkThreads>(shared.state, state);
  Fetch<kChunkThreads>(shared.k, head.keys());
  Fetch<kChunkThreads>(shared.writes, head.In(call.writes, kChunkValues));
  Fetch<kChunkThreads>(shared.grad_reads, head.In(call.grad_reads, kChunkValues));
  Fetch<kChunkThreads>(shared.grad_values, head.In(call.grad_values, kChunkValues));
  shared.gates.Fetch(head);
  float over_chunk = 0;  // The gradient of the whole chunk's log-decay.
#pragma unroll 4
  for (int i = 8 * threadIdx.x; i < kStateValues; i += 8 * kChunkThreads)
    over_chunk += Dot(Load<Bf16, 8>(state, i), Load<Bf16, 8>(grad_state, i));
  FinishFetches();
  over_chunk *= gates.OverChunk();

  ByKey grad_q = {};
  ReaderGradient(shared, shared.grad_reads, grad_q, [](float x, int) { return x; });
  StoreRows(head.In(call.grad_queries, kChunkValues), grad_q);
  const Floats<2> as_query = RowDots(grad_q, [&](uint32_t (&a)[4], int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first + FragmentRow(i % 2), column = FragmentColumn(2 * step + i / 2);
      a[i] = *reinterpret_cast<const uint32_t*>(head.queries() + row * kFusedDeltaDim + column);
    }
  });

  ByKey grad_k = {};
  ReaderGradient(shared, shared.grad_values, grad_k, [&](float x, int row) {
    if (row < chunk.rest) {
      const float beta = gates.beta[row];
      Store<Bf16, 1>(call.out, (chunk.row + row) * call.out_stride + head.b(),
                     {{x * (1 - beta) / fmaxf(beta, 1e-30f)}});
    }
    return 0.f;
  });
  ForEachValue(grad_k, [](float& x, int, int) { x = -x; });
  const Floats<2> as_later = RowDots(grad_k, shared.k.Rows(first));

  __syncthreads();
  Fetch<kChunkThreads>(shared.state, grad_state);
  ByRow by_keys = {};
  AddDotProducts<2>(by_keys, shared.grad_values, shared.writes.Rows(first));
  ForEachValue(by_keys, [&](float& x, int j, int i) {
    x *= i == first + j ? 0 : -gates.Between(i, first + j);
  });
  AddWeightedRows(grad_k, shared.k, Operand(by_keys));
  const Floats<2> before_end = RowDots(grad_k, shared.k.Rows(first));
  FinishFetches();
  AddWeightedRows<2>(grad_k, shared.state, [&](uint32_t (&a)[4], int step) {
    shared.writes.LoadOperand(a, first, step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float decay = gates.ToEnd(first + FragmentRow(i % 2));
      const Floats<2> pair = Unpack(a[i]);
      a[i] = PackBf16(pair[0] * decay, pair[1] * decay);
    }
  });
  const Floats<2> after_end = RowDots(grad_k, shared.k.Rows(first));

  __syncthreads();
  Fetch<kChunkThreads>(shared.q, head.queries());
  ByRow by_queries = {};
  AddDotProducts<2>(by_queries, shared.grad_reads, shared.writes.Rows(first));
  ForEachValue(by_queries, [&](float& x, int j, int i) { x *= gates.Between(i, first + j); });
  FinishFetches();
  AddWeightedRows(grad_k, shared.q, Operand(by_queries));
  StoreRows(head.In(call.grad_keys, kChunkValues), grad_k);
  const Floats<2> as_both = RowDots(grad_k, shared.k.Rows(first));

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (Lane() % 4 != 0) continue;
    over_chunk += after_end[half] - before_end[half];
    shared.grad_sums[first + FragmentRow(half)] =
        as_query[half] + 2 * as_later[half] - as_both[half];
  }
  float grad_step = BlockSum(over_chunk);
  const int own = threadIdx.x;
  if (own >= kDeltaChunk || own >= chunk.rest) return;
  for (int row = kDeltaChunk - 1; row >= own; --row) grad_step += shared.grad_sums[row];
  const float a = Load<Bf16, 1>(call.joined, (chunk.row + own) * call.columns + head.a())[0];
  Store<Bf16, 1>(call.out, (chunk.row + own) * call.out_stride + head.a(),
                 {{-grad_step * call.rate[blockIdx.y] * Logistic(a + call.bias[blockIdx.y])}});
}

void Run(const DeltaSlabCall& call, Stream stream) {
  const dim3 channels(call.chunks, call.channels / kFusedDeltaDim);
  const dim3 chunks(call.chunks, call.value_heads), runs(call.runs, call.value_heads);
  const bool backward = call.grad_out != nullptr;
  Launch(DeltaMixKernel, channels, kMixThreads, 0, stream, call);
  Launch(DeltaSolveKernel, chunks, kChunkThreads, sizeof(SolveMemory), stream, call);
  Launch(backward ? DeltaScanKernel<true> : DeltaScanKernel<false>, runs, kScanThreads,
         sizeof(ScanMemory), stream, call);
  if (!backward) return;
  Launch(DeltaScanBackwardKernel, runs, kScanThreads, sizeof(ScanMemory), stream, call);
  Launch(DeltaGradientKernel, chunks, kChunkThreads, sizeof(GradientMemory), stream, call);
  Launch(DeltaMixBackwardKernel, channels, kMixThreads, 0, stream, call);
}

}  // namespace
}  // namespace cohort::kernels::cuda
