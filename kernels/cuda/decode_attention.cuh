#pragma once

#include "kernels/cuda/kv_pages.cuh"
#include "kernels/cuda/rotary.cuh"

// Decode attention is bound by reading the cache, so each page is read once for all who need it.
//
// A task is one KV head, one split of one cache, and up to 16 queries as the rows of a tensor-core
// tile. For a prompt, those are the heads that share the KV head, of all the group's samples; for a
// sample's own tokens, that sample's heads. A task is one warp, alone in its block, with its own
// pipeline of copies: nothing waits at a block barrier, and the hardware's scheduler evens out the
// lengths.
//
// It is one launch. A task rotates its own queries, the one with a sample's last page stores the
// new token, and the last to finish with a query merges all their results, in a fixed order.
namespace cohort::kernels::cuda {
namespace {

struct DecodeTask {
  __device__ int queries() const { return min(samples * sharing - tile * kTileQueries, 16); }
  // Of one of the tile's queries.
  __device__ int Row(int i) const { return first_row + (tile * kTileQueries + i) / sharing; }
  __device__ int Head(int i) const {
    return kv_head * sharing + (tile * kTileQueries + i) % sharing;
  }
  // In [rows, heads], or -1 for none.
  __device__ int Index(int i, int heads) const {
    return i < queries() ? Row(i) * heads + Head(i) : -1;
  }

  bool is_prompt;
  int cache;  // The group or the row.
  int first_row, samples, sharing, tile, kv_head, split;
};

// Key and value pages take turns in a ring, so two are in flight while one is in use. The queries
// pass through the third place on their way to registers. Those of the largest heads stay there.
template <typename Page>
union DecodeMemory {
  static constexpr bool kKeepsQueries = Page::kDim > 128;
  static constexpr int kStages = kKeepsQueries ? 2 : 3;

  Page ring[kStages];
  struct {
    Page first[2];
    Tile<kTileQueries, Page::kDim> q;
    alignas(16) Bf16 token[2][Page::kDim];  // The new key and value.
  } start;
};

// Leaves the task's queries in shared memory, and with `stores` the new token in the cache.
template <typename Page>
__device__ __forceinline__ void PrepareHeads(const DecodeCall& call, const DecodeTask& task,
                                             bool stores, DecodeMemory<Page>& shared) {
  const HeadShape& shape = call.reader.shape;
  const int lanes = LanesPerHead(Page::kDim / 2, 8), queries = task.queries();
  const int count = queries + (stores ? 2 : 0);
  for (int first = 0; first < count; first += kWarp / lanes) {
    const int i = first + Lane() / lanes;
    const int head = i < queries ? task.Head(i)
                     : i < count ? shape.heads + (i - queries) * shape.kv_heads + task.kv_head
                                 : -1;
    const HeadShare<Bf16, 8> share(call.rotary, i < queries ? task.Row(i) : task.first_row, head);
    RotateHead(share, [&](int column, const Floats<8>& x) {
      void* const chunk =
          i < queries ? shared.start.q.At(i, column / 8) : &shared.start.token[i - queries][column];
      Store<Bf16, 8>(chunk, 0, x);
    });
  }
  __syncwarp();
  if (!stores) return;
  const int64_t head = HeadAt(call.rotary.slots[task.first_row], shape.kv_heads, task.kv_head);
  // Several tiles of one sample all store it, so they must not go by their own queries.
  Page::Write(call.reader.cache, head, shared.start.token[0], shared.start.token[1],
              call.grid.own_tiles == 1 ? queries : 0, shared.start.q);
  __syncwarp();
}

// Eight lanes merge the parts of `query`, unless that is -1. The whole warp calls it.
template <int D>
__device__ __forceinline__ void Merge(const DecodeCall& call, int query) {
  constexpr int kLanes = 8;
  const CacheReader& reader = call.reader;
  const int splits = reader.prompt.splits + reader.own.splits, lane = Lane() % kLanes;
  const int64_t first_part = int64_t{query} * splits;
  const auto lse = [&](int split) {
    return query >= 0 && split < splits ? call.part_lse[first_part + split] : -INFINITY;
  };
  float top = -INFINITY, sum = 0;
#pragma unroll
  for (int first = 0; first < 2 * kMostDecodeSplits; first += kLanes)
    top = fmaxf(top, lse(first + lane));
  top = WarpReduce(top, Max(), kLanes);
  Floats<4> out[D / 4 / kLanes] = {};
  for (int first = 0; first < splits; first += kLanes) {
    const float own = query >= 0 && first + lane < splits ? Exp2(lse(first + lane) - top) : 0;
#pragma unroll(D > 128 ? 4 : 8)
    for (int i = 0; i < kLanes; ++i) {
      const float weight = __shfl_sync(kAllLanes, own, Lane() - lane + i);
      sum += weight;
#pragma unroll
      for (int n = 0; n < D / 4 / kLanes; ++n) {
        const int64_t index = (first_part + first + i) * D + 4 * (n * kLanes + lane);
        Floats<4> part = {};  // A task that had no keys has not written its part.
        if (weight != 0) part = Load<float, 4>(call.parts, index);
#pragma unroll
        for (int j = 0; j < 4; ++j) out[n][j] += weight * part[j];
      }
    }
  }
  if (query < 0) return;
  const int64_t row = query / reader.shape.heads, head = query % reader.shape.heads;
#pragma unroll
  for (int n = 0; n < D / 4 / kLanes; ++n) {
#pragma unroll
    for (int j = 0; j < 4; ++j) out[n][j] *= 1 / sum;
    Store<Bf16, 4>(reader.out, row * reader.out_stride + head * D + 4 * (n * kLanes + lane),
                   out[n]);
  }
}

// Counts the task's parts as written, and merges the queries that now have all of theirs.
template <int D>
__device__ __forceinline__ void Arrive(const DecodeCall& call, int query) {
  const uint32_t others = call.reader.prompt.splits + call.reader.own.splits - 1;
  __threadfence();
  __syncwarp();
  // The last arrival leaves the count at 0.
  const bool is_last = query >= 0 && atomicInc(&call.arrivals[query], others) == others;
  uint32_t waiting = __ballot_sync(kAllLanes, is_last);
  if (waiting == 0) return;
  __threadfence();
  __syncwarp();
  while (waiting != 0) {
    int source = kWarp - 1;  // It has no query.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i == Lane() / 8 && waiting != 0) source = __ffs(waiting) - 1;
      waiting &= waiting - 1;
    }
    Merge<D>(call, __shfl_sync(kAllLanes, query, source));
  }
}

// Writes the task's part of each of its queries, of which lane i has the index of query i.
template <typename Page>
__device__ __forceinline__ void Attend(const DecodeCall& call, const DecodeTask& task, int query) {
  constexpr int D = Page::kDim;
  const CacheReader& reader = call.reader;
  const PageTable table = task.is_prompt ? reader.prompt : reader.own;
  const int length = table.lengths[task.cache];

  int first_key[2];  // That each of the lane's two queries sees.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const bool is_real = FragmentRow(half) < task.queries();
    const int later =
        is_real && task.is_prompt ? reader.own.lengths[task.Row(FragmentRow(half))] : 0;
    first_key[half] = is_real ? max(length + later - reader.rule.window, 0) : length;
  }
  const int first_seen =
      WarpReduce(min(first_key[0], first_key[1]), [](int a, int b) { return min(a, b); });
  const int all_begin = first_seen / kPageTokens;
  const int all_end = first_seen < length ? DivideUp(length, kPageTokens) : all_begin;
  const int share = max(DivideUp(all_end - all_begin, table.splits), table.least_pages);
  const int begin = all_begin + task.split * share;
  const int end = min(begin + share, all_end);

  const int own_part = query * (reader.prompt.splits + reader.own.splits) +
                       (query < 0 ? 0 : task.split + (task.is_prompt ? 0 : reader.prompt.splits));
  if (begin >= end) {
    if (query >= 0) call.part_lse[own_part] = -INFINITY;
    return;
  }

  using Memory = DecodeMemory<Page>;
  Memory& shared = *Shared<Memory>();
  const int* const pages = table.pages + int64_t{task.cache} * table.stride;
  const auto page_id = [&](int page) { return pages[min(page, end - 1)]; };
  const auto fetch = [&](int stage, bool is_key, int page, int64_t id) {
    if (page < end) {
      const int64_t head = HeadAt(id * kPageTokens, reader.shape.kv_heads, task.kv_head);
      shared.ring[stage].Fetch(reader.cache, head, is_key, length - page * kPageTokens);
    }
    CommitCopies();
  };
  int id = page_id(begin), next_id = page_id(begin + 1);
  const bool stores = !task.is_prompt && end == all_end && call.rotary.shape.kv_heads > 0;
  // The first page comes while the heads are rotated, unless the new token belongs in it.
  const int fetch_turn = stores && begin + 1 == end ? 1 : 0;
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn) {
    if (turn != fetch_turn) {
      PrepareHeads(call, task, stores, shared);
      continue;
    }
    fetch(0, true, begin, id);
    if (Memory::kStages == 3) fetch(1, false, begin, id);
  }
  uint32_t q[Memory::kKeepsQueries ? 1 : D / 16][4];
  if constexpr (!Memory::kKeepsQueries) {
#pragma unroll
    for (int step = 0; step < D / 16; ++step) Page::LoadQuery(q[step], shared.start.q, step);
  }

  const Scorer scorer(reader.rule);
  RunningAttention<D> running;
  int stage = Memory::kStages - 1;
  // Fetches into the place that was used last, and waits for the next.
  const auto advance = [&](bool is_key, int page, int page_id) -> Page& {
    __syncwarp();
    fetch(stage, is_key, page, page_id);
    WaitForCopies<Memory::kStages - 1>();
    __syncwarp();
    return shared.ring[stage = (stage + 1) % Memory::kStages];
  };
  for (int page = begin; page < end; ++page) {
    const int later_id = page_id(page + 2);
    Page& keys = Memory::kStages == 3 ? advance(true, page + 1, next_id) : advance(false, page, id);
    PageScores scores = {};
    keys.Score(scores, [&](uint32_t (&a)[4], int step) {
      if constexpr (Memory::kKeepsQueries) {
        Page::LoadQuery(a, shared.start.q, step);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = q[step][i];
      }
    });
    scorer.Apply(scores);
    ForEachValue(scores, [&](float& score, int row, int column) {
      const int key = page * kPageTokens + column;
      if (key < (row < 8 ? first_key[0] : first_key[1]) || key >= length) score = -INFINITY;
    });
    running.Weigh(scores);
    advance(Memory::kStages == 2, page + 1, next_id).AddValues(running.out, scores);
    id = next_id;
    next_id = later_id;
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto finished = running.Finish(half);
    const int64_t part = __shfl_sync(kAllLanes, own_part, FragmentRow(half));
    if (part < 0) continue;
#pragma unroll
    for (int n = 0; n < D / 16; ++n) {
      Page::StoreOut(call.parts + part * D + 16 * n, running.out[2 * n], running.out[2 * n + 1],
                     half, finished.factor);
    }
    if (Lane() % 4 == 0) call.part_lse[part] = finished.lse;
  }
}

// A row that is only padding has no group, and so no parts to merge.
template <int D>
__device__ __forceinline__ void ClearPadding(const CacheReader& reader, const DecodeTask& task) {
  for (int i = 0; i < task.queries() && task.split == 0 && Lane() < D / 8; ++i) {
    const int64_t row = int64_t{task.first_row} * reader.out_stride;
    Store<Bf16, 8>(reader.out, row + task.Head(i) * D + 8 * Lane(), {});
  }
}

// Left to itself, the compiler spills a little to fit in more warps than shared memory holds.
template <int D, bool kFp8>
__global__ void __launch_bounds__(kWarp, D > 64 ? 8 : 12) DecodeKernel(DecodeCall call) {
  const CacheReader& reader = call.reader;
  const DecodeGrid& grid = call.grid;
  const bool is_prompt = blockIdx.x < grid.prompt_blocks;
  const int caches = is_prompt ? grid.groups : reader.rows;
  for (unsigned block = blockIdx.x - (is_prompt ? 0 : grid.prompt_blocks);;
       block += is_prompt ? grid.prompt_blocks : grid.own_blocks) {
    // Tiles that read the same pages are neighbours, so the L2 cache serves all but the first.
    unsigned rest = block;
    const auto take = [&](int count) {
      const int index = rest % count;
      rest /= count;
      return index;
    };
    DecodeTask task = {.is_prompt = is_prompt, .sharing = grid.sharing};
    task.tile = take(is_prompt ? grid.prompt_tiles : grid.own_tiles);
    task.kv_head = take(reader.shape.kv_heads);
    task.cache = take(caches);
    task.split = take(is_prompt ? reader.prompt.splits : reader.own.splits);
    task.cache += rest * caches;
    if (task.cache >= reader.rows) return;
    task.first_row = is_prompt ? reader.group_starts[task.cache] : task.cache;
    task.samples = is_prompt ? reader.group_starts[task.cache + 1] - task.first_row : 1;
    if (task.samples == 0) return;
    if (!is_prompt && reader.own.lengths[task.cache] == 0) return ClearPadding<D>(reader, task);
    const int query = task.Index(Lane(), reader.shape.heads);
    Attend<std::conditional_t<kFp8, Fp8Page<D>, PlainPage<D>>>(call, task, query);
    Arrive<D>(call, query);
  }
}

void Run(const DecodeCall& call, Stream stream) {
  const bool is_fp8 = call.reader.cache.key_factors != nullptr;
  WithHeadDim(call.reader.shape.head_dim, [&]<int D>() {
    Launch(is_fp8 ? DecodeKernel<D, true> : DecodeKernel<D, false>,
           call.grid.prompt_blocks + call.grid.own_blocks, kWarp,
           is_fp8 ? sizeof(DecodeMemory<Fp8Page<D>>) : sizeof(DecodeMemory<PlainPage<D>>), stream,
           call);
  });
}

}  // namespace
}  // namespace cohort::kernels::cuda
