#pragma once

#include "kernels/cuda/attention_tiles.cuh"

// Decode attention is bound by reading the cache, so each page is read once for all who need it.
//
// A task is one KV head, one split of one cache, and up to 16 queries as the rows of a tensor-core
// tile. For a prompt, those are the heads that share the KV head, of all the group's samples; for a
// sample's own tokens, that sample's heads. A task is one warp, alone in its block, with its own
// pipeline of copies: nothing waits at a block barrier, and the hardware's scheduler evens out the
// lengths. A second kernel merges the tasks' results by their log-sum-exp.
namespace cohort::kernels::cuda {
namespace {

// Key and value pages take turns in a ring, so two are in flight while one is in use.
constexpr int kDecodeStages = 3;

template <int D>
using PageTile = Tile<kPageTokens, D>;

// How the grid is divided. The prompts' tasks come first.
struct DecodeGrid {
  COHORT_HOST_DEVICE explicit DecodeGrid(const DecodeCall& call)
      : sharing(call.shape.heads / call.shape.kv_heads),
        own_tiles(DivideUp(sharing, kTileQueries)),
        prompt_tiles(DivideUp(sharing * call.group_size, kTileQueries)) {
    // The number of groups is known only on the device. This allows for half-finished groups, and
    // if there are more still, a block takes several.
    const int likely = 2 * DivideUp(call.rows, call.group_size);
    groups = likely < call.rows ? likely : call.rows;
    prompt_blocks = prompt_tiles * call.shape.kv_heads * groups * call.prompt.splits;
    own_blocks = own_tiles * call.shape.kv_heads * call.rows * call.own.splits;
  }

  int sharing, own_tiles, prompt_tiles, groups, prompt_blocks, own_blocks;
};

struct DecodeTask {
  bool is_prompt;
  int cache;  // The group or the row.
  int first_row, samples, tile, kv_head, split;
};

template <int D>
__device__ __forceinline__ void RunDecodeTask(const DecodeCall& call, const DecodeTask& task,
                                              int sharing) {
  const PageTable table = task.is_prompt ? call.prompt : call.own;
  const int length = table.lengths[task.cache];

  // The lane's two queries: their index in [rows, heads], or -1, and the first key that each sees.
  int query[2], first_key[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int index = task.tile * kTileQueries + FragmentRow(half);
    const int row = task.first_row + index / sharing;
    const bool is_real = index / sharing < task.samples;
    query[half] = is_real ? row * call.shape.heads + task.kv_head * sharing + index % sharing : -1;
    const int later = is_real && task.is_prompt ? call.own.lengths[row] : 0;
    first_key[half] = is_real ? max(length + later - call.rule.window, 0) : length;
  }
  const int first_seen =
      WarpReduce(min(first_key[0], first_key[1]), [](int a, int b) { return min(a, b); });
  const int all_begin = first_seen / kPageTokens;
  const int all_end = first_seen < length ? DivideUp(length, kPageTokens) : all_begin;
  const int share = max(DivideUp(all_end - all_begin, table.splits), table.least_pages);
  const int begin = all_begin + task.split * share;
  const int end = min(begin + share, all_end);

  const int splits = call.prompt.splits + call.own.splits;
  const int split = task.split + (task.is_prompt ? 0 : call.prompt.splits);
  if (begin >= end) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (query[half] < 0 || Lane() % 4 != 0) continue;
      call.part_lse[int64_t{query[half]} * splits + split] = -INFINITY;
    }
    return;
  }

  PageTile<D>* const ring = Shared<PageTile<D>>();
  const int* const pages = table.pages + int64_t{task.cache} * table.stride;
  const auto page_id = [&](int page) { return pages[min(page, end - 1)]; };
  const auto fetch = [&](int stage, const void* cache, int page, int id) {
    if (page < end) {
      const Bf16* const source =
          static_cast<const Bf16*>(cache) +
          (int64_t{id} * call.shape.kv_heads + task.kv_head) * kPageTokens * D;
      ring[stage].template Fill<kWarp>(length - page * kPageTokens,
                                       [&](int row) { return source + row * D; });
    }
    CommitCopies();
  };
  const int first_id = page_id(begin);
  int next_id = page_id(begin + 1);
  fetch(0, call.keys, begin, first_id);
  fetch(1, call.values, begin, first_id);

  uint32_t q[D / 16][4];
#pragma unroll
  for (int step = 0; step < D / 16; ++step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t index = int64_t{query[i % 2]} * D + FragmentColumn(2 * step + i / 2);
      q[step][i] = query[i % 2] < 0 ? 0 : static_cast<const uint32_t*>(call.q)[index / 2];
    }
  }

  const Scorer scorer(call.rule);
  RunningAttention<D> running;
  int key_stage = 0;
  for (int page = begin; page < end; ++page) {
    const int value_stage = (key_stage + 1) % kDecodeStages;
    const int free_stage = (key_stage + 2) % kDecodeStages;
    const int id = next_id;
    next_id = page_id(page + 2);

    fetch(free_stage, call.keys, page + 1, id);
    WaitForCopies<2>();
    __syncwarp();
    float scores[kPageTokens / 8][4] = {};
    AddDotProducts(scores, ring[key_stage], [&](uint32_t (&a)[4], int step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = q[step][i];
    });
    __syncwarp();
    fetch(key_stage, call.values, page + 1, id);

#pragma unroll
    for (int group = 0; group < kPageTokens / 8; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = page * kPageTokens + FragmentColumn(group) + i % 2;
        const float score = scorer(scores[group][i]);
        scores[group][i] = key >= first_key[i / 2] && key < length ? score : -INFINITY;
      }
    }
    running.Weigh(scores);
    WaitForCopies<2>();
    __syncwarp();
    AddWeightedRows(running.out, ring[value_stage], Operand(scores));
    __syncwarp();
    key_stage = free_stage;
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto finished = running.Finish(half);
    if (query[half] < 0) continue;
    const int64_t part = int64_t{query[half]} * splits + split;
    StoreRow<float>(call.parts, part * D, running.out, half, finished.factor);
    if (Lane() % 4 == 0) call.part_lse[part] = finished.lse;
  }
}

template <int D>
__global__ void __launch_bounds__(kWarp) DecodeKernel(DecodeCall call) {
  const DecodeGrid grid(call);
  DecodeTask task;
  task.is_prompt = blockIdx.x < grid.prompt_blocks;
  // Tiles that read the same pages are neighbours, so the L2 cache serves all but the first.
  int rest = blockIdx.x - (task.is_prompt ? 0 : grid.prompt_blocks);
  const auto take = [&](int count) {
    const int index = rest % count;
    rest /= count;
    return index;
  };
  const int caches = task.is_prompt ? grid.groups : call.rows;
  task.tile = take(task.is_prompt ? grid.prompt_tiles : grid.own_tiles);
  task.kv_head = take(call.shape.kv_heads);
  task.cache = take(caches);
  task.split = rest;
  for (; task.cache < call.rows; task.cache += caches) {
    task.first_row = task.is_prompt ? call.group_starts[task.cache] : task.cache;
    task.samples = task.is_prompt ? call.group_starts[task.cache + 1] - task.first_row : 1;
    if (task.samples == 0) return;
    RunDecodeTask<D>(call, task, grid.sharing);
  }
}

constexpr int kMergeThreads = 128;

// A warp merges one query's parts. Each lane weighs one part, and then takes some columns of all.
template <int D>
__global__ void __launch_bounds__(kMergeThreads) MergeKernel(DecodeCall call) {
  static_assert(2 * kMostDecodeSplits <= kWarp);
  constexpr int N = D / kWarp;
  const int query = blockIdx.x * (kMergeThreads / kWarp) + threadIdx.x / kWarp;
  if (query >= call.rows * call.shape.heads) return;
  const int splits = call.prompt.splits + call.own.splits;
  const int64_t first_part = int64_t{query} * splits;
  Floats<N> out = {};
  if (call.own.lengths[query / call.shape.heads] > 0) {
    const float lse = Lane() < splits ? call.part_lse[first_part + Lane()] : -INFINITY;
    float weight = Exp2(lse - WarpReduce(lse, Max()));
    weight /= WarpReduce(weight, Sum());
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      const float factor = __shfl_sync(kAllLanes, weight, split);
      Floats<N> part = {};  // A task that had no keys has not written its part.
      if (factor != 0) part = Load<float, N>(call.parts, (first_part + split) * D + Lane() * N);
#pragma unroll
      for (int i = 0; i < N; ++i) out[i] += factor * part[i];
    }
  }
  const int64_t row = query / call.shape.heads, head = query % call.shape.heads;
  Store<Bf16, N>(call.out, row * call.out_stride + head * D + Lane() * N, out);
}

// For float32 and other head sizes: a warp for each query, which shares nothing. Its lanes take a
// page's keys to score them, and then the columns to add up the values.
template <typename T>
__global__ void __launch_bounds__(kWarp) SimpleDecodeKernel(DecodeCall call) {
  static_assert(kPageTokens == kWarp);
  const int dim = call.shape.head_dim;
  const int row = blockIdx.x, kv_head = blockIdx.y / (call.shape.heads / call.shape.kv_heads);
  const int64_t query = (int64_t{row} * call.shape.heads + blockIdx.y) * dim;
  float* const weights = Shared<float>();
  float* const q = weights + kWarp;
  float* const out = q + dim;
  for (int d = Lane(); d < dim; d += kWarp) {
    q[d] = Load<T, 1>(call.q, query + d)[0];
    out[d] = 0;
  }
  int groups_started = 0;
  for (int g = Lane(); g < call.rows; g += kWarp) groups_started += call.group_starts[g] <= row;
  const int group = WarpReduce(groups_started, Sum()) - 1;
  const int own_length = call.own.lengths[row];
  __syncwarp();

  float top = -INFINITY, sum = 0;
  for (int part = 0; part < 2 && own_length > 0; ++part) {
    const PageTable table = part == 0 ? call.prompt : call.own;
    const int cache = part == 0 ? group : row;
    const int length = table.lengths[cache];
    const int first_key = max(length + (part == 0 ? own_length : 0) - call.rule.window, 0);
    for (int page = first_key / kWarp; first_key < length && page * kWarp < length; ++page) {
      const int64_t id = table.pages[int64_t{cache} * table.stride + page];
      const int64_t source = (id * call.shape.kv_heads + kv_head) * kWarp * dim;
      float score = 0;
      for (int d = 0; d < dim; ++d)
        score += q[d] * Load<T, 1>(call.keys, source + Lane() * dim + d)[0];
      score *= call.rule.scale;
      if (call.rule.softcap > 0) score = call.rule.softcap * tanhf(score / call.rule.softcap);
      const int key = page * kWarp + Lane();
      if (key < first_key || key >= length) score = -INFINITY;

      const float new_top = fmaxf(top, WarpReduce(score, Max()));
      const float decay = Exp(top - new_top);
      top = new_top;
      weights[Lane()] = Exp(score - top);
      sum = sum * decay + weights[Lane()];
      __syncwarp();
      const int keys = min(length - page * kWarp, kWarp);
      for (int d = Lane(); d < dim; d += kWarp) {
        float mixed = out[d] * decay;
        for (int k = 0; k < keys; ++k)
          mixed += weights[k] * Load<T, 1>(call.values, source + k * dim + d)[0];
        out[d] = mixed;
      }
      __syncwarp();
    }
  }
  sum = WarpReduce(sum, Sum());
  const int64_t result = int64_t{row} * call.out_stride + blockIdx.y * dim;
  for (int d = Lane(); d < dim; d += kWarp) {
    Store<T, 1>(call.out, result + d, {{own_length > 0 ? out[d] / sum : 0}});
  }
}

void Run(const DecodeCall& call, Stream stream) {
  if (call.parts == nullptr) {
    Launch(call.is_bf16 ? SimpleDecodeKernel<Bf16> : SimpleDecodeKernel<float>,
           dim3(call.rows, call.shape.heads), kWarp,
           (kWarp + 2 * call.shape.head_dim) * sizeof(float), stream, call);
    return;
  }
  const DecodeGrid grid(call);
  WithHeadDim(call.shape.head_dim, [&]<int D>() {
    Launch(DecodeKernel<D>, grid.prompt_blocks + grid.own_blocks, kWarp,
           kDecodeStages * sizeof(PageTile<D>), stream, call);
    Launch(MergeKernel<D>, DivideUp(call.rows * call.shape.heads, kMergeThreads / kWarp),
           kMergeThreads, 0, stream, call);
  });
}

}  // namespace
}  // namespace cohort::kernels::cuda
