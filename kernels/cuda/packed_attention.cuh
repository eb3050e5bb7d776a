#pragma once

#include "kernels/cuda/attention_tiles.cuh"

// Packed attention on tensor cores, with a soft-cap, reading a shared prompt where it lies.
//
// Every pass has one shape. A thread block holds a TokenBlock's rows, 16 for each warp, and streams
// past them the tokens that they meet: keys past queries, or queries past keys. Only tokens of one
// sequence meet, so their positions alone give the mask. Each result has one writer, so there are
// no atomics and every run gives the same bits.
namespace cohort::kernels::cuda {
namespace {

constexpr int kPackedThreads = kBlockTokens / 16 * kWarp;

// Tokens a step. The largest heads must fit in the 99 KiB of the smallest shared memory.
template <int D>
constexpr int kStepTokens = D == 256 ? 16 : 32;

// The streamed tokens are numbered from `begin` to `end`, and lie in up to two runs of rows.
struct TokenStream {
  int begin, end;
  int second_run;  // The number at which it starts.
  int first_offset, second_offset;

  __device__ int Row(int i) const { return i + (i < second_run ? first_offset : second_offset); }
};

__device__ __forceinline__ int FirstPosition(const TokenBlock& block) {
  return block.prefix_length + block.begin - block.segment_begin;
}

// The keys that the block's queries see, numbered by position.
__device__ __forceinline__ TokenStream KeysOf(const TokenBlock& block, int window) {
  const int first = FirstPosition(block);
  return {max(first + 1 - window, 0), first + block.count, block.prefix_length, block.prefix_begin,
          block.segment_begin - block.prefix_length};
}

// The queries that may see the block's keys, numbered by row.
__device__ __forceinline__ TokenStream QueriesOf(const TokenBlock& block) {
  return {block.begin, block.readers_end, 0, 0, 0};
}

// One head of a [tokens, heads, D] tensor.
template <int D>
struct HeadRows {
  const void* data;
  int stride, head;

  __device__ int64_t Index(int row) const { return int64_t{row} * stride + head * D; }

  __device__ void CopyTo(Tile<kBlockTokens, D>& tile, const TokenBlock& block) const {
    tile.template Fill<kPackedThreads>(block.count, [&](int i) { return At(block.begin + i); });
  }

  __device__ void CopyTo(Tile<kStepTokens<D>, D>& tile, const TokenStream& stream,
                         int first) const {
    tile.template Fill<kPackedThreads>(stream.end - first,
                                       [&](int i) { return At(stream.Row(first + i)); });
  }

  __device__ const Bf16* At(int row) const { return static_cast<const Bf16*>(data) + Index(row); }
};

__device__ __forceinline__ int WarpFirstRow() { return threadIdx.x / kWarp * 16; }

template <int D>
struct PackedForwardShared {
  Tile<kBlockTokens, D> q;
  Tile<kStepTokens<D>, D> k[2], v[2];
};

template <int D>
__global__ void __launch_bounds__(kPackedThreads) PackedForwardKernel(PackedCall call) {
  constexpr int N = kStepTokens<D>;
  auto& shared = *Shared<PackedForwardShared<D>>();
  const TokenBlock block = call.blocks[blockIdx.x];
  const TokenStream keys = KeysOf(block, call.rule.window);
  const int head = blockIdx.y, kv_head = head / (call.shape.heads / call.shape.kv_heads);
  const HeadRows<D> q = {call.q, call.shape.heads * D, head};
  const auto fetch = [&](int stage, int first) {
    HeadRows<D>{call.k, call.shape.kv_heads * D, kv_head}.CopyTo(shared.k[stage], keys, first);
    HeadRows<D>{call.v, call.shape.kv_heads * D, kv_head}.CopyTo(shared.v[stage], keys, first);
    CommitCopies();
  };
  q.CopyTo(shared.q, block);
  fetch(0, keys.begin);

  const Scorer scorer(call.rule);
  const int warp_position = FirstPosition(block) + WarpFirstRow();
  RunningAttention<D> running;
  for (int first = keys.begin, stage = 0; first < keys.end; first += N, stage ^= 1) {
    WaitForCopies<0>();
    __syncthreads();  // This stage has arrived, and all warps are done with the other.
    if (first + N < keys.end) fetch(stage ^ 1, first + N);
    if (WarpFirstRow() >= block.count || first >= warp_position + 16) continue;

    float scores[N / 8][4] = {};
    AddDotProducts(scores, shared.k[stage], [&](uint32_t (&a)[4], int step) {
      shared.q.LoadOperand(a, WarpFirstRow(), step);
    });
    scorer.Apply(scores);
    ForEachValue(scores, [&](float& score, int row, int column) {
      const int distance = warp_position + row - (first + column);
      if (distance < 0 || distance >= call.rule.window) score = -INFINITY;
    });
    running.Weigh(scores);
    AddWeightedRows(running.out, shared.v[stage], Operand(scores));
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto finished = running.Finish(half);
    const int row = block.begin + WarpFirstRow() + FragmentRow(half);
    if (row >= block.begin + block.count) continue;
    StoreRow<Bf16>(call.out, int64_t{row} * call.out_stride + head * D, running.out, half,
                   finished.factor);
    if (Lane() % 4 == 0) call.lse[int64_t{head} * call.tokens + row] = finished.lse / kLog2E;
  }
}

// A warp for each token and head.
__global__ void __launch_bounds__(kPackedThreads) StatisticsKernel(PackedBackwardCall call) {
  const PackedCall& forward = call.forward;
  const int token = blockIdx.x, head = (blockIdx.y * blockDim.x + threadIdx.x) / kWarp;
  if (head >= forward.shape.heads) return;
  const int64_t row = token, first = head * forward.shape.head_dim;
  float expected = 0;
  for (int column = 4 * Lane(); column < forward.shape.head_dim; column += 4 * kWarp) {
    const Floats<4> out = Load<Bf16, 4>(forward.out, row * forward.out_stride + first + column);
    const Floats<4> grad =
        Load<Bf16, 4>(call.grad_out, row * call.grad_out_stride + first + column);
#pragma unroll
    for (int i = 0; i < 4; ++i) expected += out[i] * grad[i];
  }
  expected = WarpReduce(expected, Sum());
  if (Lane() != 0) return;
  const int64_t index = int64_t{head} * forward.tokens + token;
  call.statistics[index] = {call.token_table[token].position, forward.lse[index] * kLog2E,
                            expected};
}

// Scores come from the "first" tensors, q and k, and the weights' gradients from the "second",
// grad_out and v.
template <int D>
struct PackedBackwardShared {
  Tile<kBlockTokens, D> held_first, held_second;
  Tile<kStepTokens<D>, D> first[2], second[2];
  TokenStatistics statistics[2][kStepTokens<D>];
};

// blockIdx.y runs over the heads of grad_k, grad_v and grad_q, longest work first. Keys and values
// have separate blocks because the largest heads leave registers for only one sum.
template <int D>
__global__ void __launch_bounds__(kPackedThreads) PackedBackwardKernel(PackedBackwardCall call) {
  constexpr int N = kStepTokens<D>;
  auto& shared = *Shared<PackedBackwardShared<D>>();
  const PackedCall& forward = call.forward;
  const int heads = forward.shape.heads, kv_heads = forward.shape.kv_heads;
  const int sharing = heads / kv_heads;
  const bool for_q = blockIdx.y >= 2 * kv_heads;
  const bool for_v = !for_q && blockIdx.y >= kv_heads;
  const int held_head = for_q ? blockIdx.y - 2 * kv_heads : blockIdx.y % kv_heads;
  const TokenBlock block = forward.blocks[blockIdx.x];
  const TokenStream stream = for_q ? KeysOf(block, forward.rule.window) : QueriesOf(block);

  // Keys meet the queries of each head that shares them, one head after another.
  const int head_steps = DivideUp(stream.end - stream.begin, N);
  const int steps = for_q ? head_steps : head_steps * sharing;
  const auto fetch = [&](int step) {
    const int first = stream.begin + step % head_steps * N;
    const int head = for_q ? held_head / sharing : held_head * sharing + step / head_steps;
    HeadRows<D>{for_q ? forward.k : forward.q, (for_q ? kv_heads : heads) * D, head}.CopyTo(
        shared.first[step % 2], stream, first);
    HeadRows<D>{for_q ? forward.v : call.grad_out, for_q ? kv_heads * D : call.grad_out_stride,
                head}
        .CopyTo(shared.second[step % 2], stream, first);
    if (threadIdx.x < N) {
      const int row = stream.Row(min(first + static_cast<int>(threadIdx.x), stream.end - 1));
      CopyAsync(&shared.statistics[step % 2][threadIdx.x],
                &call.statistics[int64_t{head} * forward.tokens + row], true);
    }
    CommitCopies();
  };
  const HeadRows<D> held = {for_q ? forward.q : forward.k, (for_q ? heads : kv_heads) * D,
                            held_head};
  held.CopyTo(shared.held_first, block);
  if (!for_v) {
    HeadRows<D>{for_q ? call.grad_out : forward.v, for_q ? call.grad_out_stride : held.stride,
                held_head}
        .CopyTo(shared.held_second, block);
  }
  fetch(0);

  TokenStatistics own[2];  // Of a key's, only the position is used.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = block.begin + min(WarpFirstRow() + FragmentRow(half), block.count - 1);
    own[half] = call.statistics[int64_t{held_head} * forward.tokens + row];
  }

  const Scorer scorer(forward.rule);
  float grad[D / 8][4] = {};
  for (int step = 0; step < steps; ++step) {
    WaitForCopies<0>();
    __syncthreads();
    if (step + 1 < steps) fetch(step + 1);
    if (WarpFirstRow() >= block.count) continue;

    const int stage = step % 2;
    float scores[N / 8][4] = {}, grad_weights[N / 8][4] = {};
    AddDotProducts(scores, shared.first[stage], [&](uint32_t (&a)[4], int columns) {
      shared.held_first.LoadOperand(a, WarpFirstRow(), columns);
    });
    if (!for_v) {
      AddDotProducts(grad_weights, shared.second[stage], [&](uint32_t (&a)[4], int columns) {
        shared.held_second.LoadOperand(a, WarpFirstRow(), columns);
      });
    }
    const int remaining = stream.end - stream.begin - step % head_steps * N;
    // The query's are the lane's own if it holds the queries.
    const auto statistics = [&](int group, int i, bool is_own) {
      return is_own ? own[i / 2] : shared.statistics[stage][FragmentColumn(group) + i % 2];
    };
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
      grad_weights[i / 4][i % 4] -= statistics(i / 4, i % 4, for_q).expected;
    scorer.Apply(scores, [&](int group, int i, float slope) { grad_weights[group][i] *= slope; });
#pragma unroll
    for (int group = 0; group < N / 8; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const TokenStatistics query = statistics(group, i, for_q);
        const int distance = query.position - statistics(group, i, !for_q).position;
        const bool is_seen = FragmentColumn(group) + i % 2 < remaining && distance >= 0 &&
                             distance < forward.rule.window;
        const float weight = Exp2(scores[group][i] - query.lse);
        scores[group][i] = !is_seen ? 0 : for_v ? weight : weight * grad_weights[group][i];
      }
    }
    AddWeightedRows(grad, for_v ? shared.second[stage] : shared.first[stage], Operand(scores));
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = block.begin + WarpFirstRow() + FragmentRow(half);
    if (row >= block.begin + block.count) continue;
    StoreRow<Bf16>(for_q   ? call.grad_q
                   : for_v ? call.grad_v
                           : call.grad_k,
                   held.Index(row), grad, half, for_v ? 1 : forward.rule.scale);
  }
}

void Run(const PackedCall& call, Stream stream) {
  WithHeadDim(call.shape.head_dim, [&]<int D>() {
    Launch(PackedForwardKernel<D>, dim3(call.block_count, call.shape.heads), kPackedThreads,
           sizeof(PackedForwardShared<D>), stream, call);
  });
}

void Run(const PackedBackwardCall& call, Stream stream) {
  const PackedCall& forward = call.forward;
  const HeadShape& shape = forward.shape;
  Launch(StatisticsKernel, dim3(forward.tokens, DivideUp(shape.heads, kPackedThreads / kWarp)),
         kPackedThreads, 0, stream, call);
  WithHeadDim(shape.head_dim, [&]<int D>() {
    Launch(PackedBackwardKernel<D>, dim3(forward.block_count, 2 * shape.kv_heads + shape.heads),
           kPackedThreads, sizeof(PackedBackwardShared<D>), stream, call);
  });
}

}  // namespace
}  // namespace cohort::kernels::cuda
