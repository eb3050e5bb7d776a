#pragma once

#include "kernels/cuda/attention_tiles.cuh"
#include "kernels/cuda/delta_mix.cuh"

// The gated delta rule on tensor cores, in the terms of kernels/delta/rule.h. One kernel solves all
// chunks' systems at once. Then a block carries one head's state through one run's chunks. The
// state's value columns never meet, so a warp holds sixteen of them, transposed and in float32, and
// needs no other warp's results. Only the operands of products are rounded to bfloat16.
namespace cohort::kernels::cuda {
namespace {

constexpr int kChunkThreads = kDeltaChunk / 16 * kWarp;    // A warp for 16 rows of a chunk,
constexpr int kScanThreads = kFusedDeltaDim / 16 * kWarp;  // or for 16 value columns.
constexpr int kPairValues = kDeltaChunk * kDeltaChunk;
constexpr int kStateValues = kFusedDeltaDim * kFusedDeltaDim;

using ChunkTile = Tile<kDeltaChunk, kFusedDeltaDim>;
using PairTile = Tile<kDeltaChunk, kDeltaChunk>;
using ByRow = float[kDeltaChunk / 8][4];     // A warp's 16 of something, for each row of a chunk,
using ByKey = float[kFusedDeltaDim / 8][4];  // or for each column of a key.

__device__ __forceinline__ int FirstOfWarp() { return threadIdx.x / kWarp * 16; }

// The block's value head, in one chunk.
struct ChunkHead {
  __device__ ChunkHead(const DeltaSlabCall& call, int64_t chunk)
      : call(call), chunk(chunk), index(chunk * call.value_heads + blockIdx.y) {}

  __device__ const Bf16* Mixed(int head) const {
    return static_cast<const Bf16*>(call.mixed) +
           (chunk * call.channels + head * kFusedDeltaDim) * kDeltaChunk;
  }
  __device__ int key_head() const { return blockIdx.y / (call.value_heads / call.key_heads); }
  __device__ const Bf16* queries() const { return Mixed(key_head()); }
  __device__ const Bf16* keys() const { return Mixed(call.key_heads + key_head()); }
  __device__ const Bf16* values() const { return Mixed(2 * call.key_heads + blockIdx.y); }
  // Its part of a scratch array that has so many values for each.
  __device__ Bf16* In(void* array, int values) const {
    return static_cast<Bf16*>(array) + index * values;
  }

  // Columns of `joined`.
  __device__ int z() const { return call.channels + blockIdx.y * kFusedDeltaDim; }
  __device__ int b() const { return call.columns - 2 * call.value_heads + blockIdx.y; }
  __device__ int a() const { return call.columns - call.value_heads + blockIdx.y; }

  const DeltaSlabCall& call;
  const int64_t chunk, index;
};

template <int kThreads, int kRows, int D>
__device__ __forceinline__ void Fetch(Tile<kRows, D>& tile, const Bf16* source) {
  tile.template Fill<kThreads>(kRows, [&](int row) { return source + row * D; });
}

struct Gates : DeltaGates {
  __device__ void Fetch(const ChunkHead& head) {
    if (threadIdx.x >= sizeof(DeltaGates) / 16) return;
    CopyAsync(reinterpret_cast<char*>(this) + 16 * threadIdx.x,
              reinterpret_cast<const char*>(head.call.gates + head.index) + 16 * threadIdx.x, true);
  }

  __device__ float Between(int later, int earlier) const {
    return later >= earlier ? Exp2(sums[later] - sums[earlier]) : 0;
  }
  __device__ float FromStart(int row) const { return Exp2(sums[row]); }
  __device__ float ToEnd(int row) const { return Between(kDeltaChunk - 1, row); }
  __device__ float OverChunk() const { return FromStart(kDeltaChunk - 1); }
};

__device__ __forceinline__ void FinishFetches() {
  CommitCopies();
  WaitForCopies<0>();
  __syncthreads();
}

template <int kGroups>
__device__ __forceinline__ void StoreRows(Bf16* matrix, const float (&x)[kGroups][4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half)
    StoreRow<Bf16>(matrix, (FirstOfWarp() + FragmentRow(half)) * kGroups * 8, x, half, 1);
}

struct SolveMemory {
  ChunkTile q, k;
  float lower[kDeltaChunk][kDeltaChunk + 4];
  Gates gates;
  float steps[kDeltaChunk];
};

__global__ void __launch_bounds__(kChunkThreads) DeltaSolveKernel(DeltaSlabCall call) {
  SolveMemory& shared = *Shared<SolveMemory>();
  const ChunkHead head(call, blockIdx.x);
  const DeltaChunk chunk = call.table[blockIdx.x];
  const int own = threadIdx.x;  // A row of the gates, and then a column of the inverse.
  Fetch<kChunkThreads>(shared.q, head.queries());
  Fetch<kChunkThreads>(shared.k, head.keys());
  if (own < kDeltaChunk) {
    float beta = 0, step = 0;
    if (own < chunk.rest) {
      const int64_t row = (chunk.row + own) * call.columns;
      beta = Logistic(Load<Bf16, 1>(call.joined, row + head.b())[0]);
      step = Softplus(Load<Bf16, 1>(call.joined, row + head.a())[0] + call.bias[blockIdx.y]);
    }
    call.gates[head.index].beta[own] = shared.gates.beta[own] = beta;
    shared.steps[own] = -kLog2E * call.rate[blockIdx.y] * step;
  }
  __syncthreads();
  if (own < kDeltaChunk) {
    float sum = 0;
    for (int row = 0; row <= own; ++row) sum += shared.steps[row];
    call.gates[head.index].sums[own] = shared.gates.sums[own] = sum;
  }
  FinishFetches();

  const int first = FirstOfWarp();
  ByRow scores = {}, overlaps = {};
  AddDotProducts(scores, shared.k, shared.q.Rows(first));
  ForEachValue(scores, [&](float& x, int i, int j) { x *= shared.gates.Between(first + i, j); });
  StoreRows(head.In(call.scores, kPairValues), scores);
  AddDotProducts(overlaps, shared.k, shared.k.Rows(first));
  ForEachValue(overlaps, [&](float x, int i, int j) {
    shared.lower[first + i][j] =
        x * shared.gates.Between(first + i, j) * shared.gates.beta[first + i];
  });
  __syncthreads();
  if (own >= kDeltaChunk) return;

  // Where keys repeat, a row's terms all but cancel. So what its rounding loses is kept too.
  float inverse[kDeltaChunk];
#pragma unroll
  for (int row = 0; row < kDeltaChunk; ++row) {
    inverse[row] = row == own;
#pragma unroll
    for (int j = 0; j < row; ++j) inverse[row] -= shared.lower[row][j] * inverse[j];
    Bf16* const parts = head.In(call.inverses, 2 * kPairValues) + row * kDeltaChunk + own;
    Store<Bf16, 1>(parts, 0, {{inverse[row]}});
    Store<Bf16, 1>(parts, kPairValues, {{inverse[row] - Rounded<Bf16>(inverse[row])}});
  }
}

struct ScanMemory {
  // `third` comes as the values, or as the gradient of the reads.
  __device__ void Fetch(const ChunkHead& head, const Bf16* third) {
    __syncthreads();  // The last chunk's are in use until here.
    cuda::Fetch<kScanThreads>(q, head.queries());
    cuda::Fetch<kScanThreads>(k, head.keys());
    cuda::Fetch<kScanThreads>(rows, third);
    const Bf16* const parts = head.In(head.call.inverses, 2 * kPairValues);
    cuda::Fetch<kScanThreads>(inverse, parts);
    cuda::Fetch<kScanThreads>(inverse_rest, parts + kPairValues);
    cuda::Fetch<kScanThreads>(scores, head.In(head.call.scores, kPairValues));
    gates.Fetch(head);
    FinishFetches();
  }

  ChunkTile q, k, rows, writes;
  PairTile inverse, inverse_rest, scores;
  Gates gates;
};

// A tile as the warps of a scan count, by their own columns and then by its rows, as the left side
// of a product. Each value is multiplied by factor(row).
template <typename Factor>
__device__ __forceinline__ auto Transposed(ChunkTile& tile, Factor factor) {
  return [&tile, factor](uint32_t (&a)[4], int step) {
    const int row = 16 * step + Lane() % 8 + Lane() / 16 * 8;
    LoadMatricesTransposed(a, tile.At(row, FirstOfWarp() / 8 + Lane() / 8 % 2));
    if constexpr (!std::is_null_pointer_v<Factor>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int first = FragmentColumn(2 * step + i / 2);
        a[i] = PackBf16(Unpack(a[i])[0] * factor(first), Unpack(a[i])[1] * factor(first + 1));
      }
    }
  };
}

__device__ __forceinline__ void AddTransposed(ChunkTile& tile, ByRow& sums) {
#pragma unroll
  for (int step = 0; step < kDeltaChunk / 16; ++step) {
    uint32_t a[4];
    Transposed(tile, nullptr)(a, step);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[2 * step + i / 4][i % 4] += Unpack(a[i / 2])[i % 2];
  }
}

__device__ __forceinline__ void WriteTransposed(ChunkTile& tile, const ByRow& values) {
#pragma unroll
  for (int i = 0; i < kDeltaChunk / 4; ++i) {
    const int group = i / 2, half = i % 2;
    void* const chunk = tile.At(8 * group + Lane() / 4, FirstOfWarp() / 8 + half);
    static_cast<uint32_t*>(chunk)[Lane() % 4] =
        TransposeMatrix(PackBf16(values[group][2 * half], values[group][2 * half + 1]));
  }
}

constexpr int kScanPasses = kDeltaChunk * kHeadLanes / kScanThreads;

// The row of a chunk that a thread has eight columns of, in each pass over a tile.
__device__ __forceinline__ int RowOfPass(int pass) {
  return pass * (kScanThreads / kHeadLanes) + threadIdx.x / kHeadLanes;
}

__device__ __forceinline__ void CopyOut(ChunkTile& tile, Bf16* target) {
  using Bytes = Vector<uint32_t, 4>;
#pragma unroll
  for (int pass = 0; pass < kScanPasses; ++pass) {
    reinterpret_cast<Bytes*>(target)[pass * kScanThreads + threadIdx.x] =
        *static_cast<const Bytes*>(tile.At(RowOfPass(pass), threadIdx.x % kHeadLanes));
  }
}

// Calls move(a value in registers, its place in `matrices`) for the thread's share of a state.
template <typename Move>
__device__ __forceinline__ void MoveState(const DeltaSlabCall& call, float* matrices, ByKey& state,
                                          Move move) {
  float* const own =
      matrices + (int64_t{blockIdx.x} * call.value_heads + blockIdx.y) * kStateValues;
  ForEachValue(state, [&](float& x, int value, int key) {
    move(x, own[key * kFusedDeltaDim + FirstOfWarp() + value]);
  });
}

// The norm of the reads, and the gate. kBackward writes the gradients of z and of the reads.
template <bool kBackward>
__device__ __forceinline__ void Gate(const ChunkHead& head, ChunkTile& reads) {
  const DeltaSlabCall& call = head.call;
  const DeltaChunk chunk = call.table[head.chunk];
  const int column = threadIdx.x % kHeadLanes * 8, value = blockIdx.y * kFusedDeltaDim + column;
  const Floats<8> norm = Load<float, 8>(call.norm, column);
  Floats<8> all_z[kScanPasses] = {}, all_grad[kScanPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kScanPasses; ++pass) {
    if (RowOfPass(pass) >= chunk.rest) continue;
    const int64_t row = chunk.row + RowOfPass(pass);
    all_z[pass] = Load<Bf16, 8>(call.joined, row * call.columns + head.z() + column);
    if (kBackward) all_grad[pass] = Load<Bf16, 8>(call.grad_out, row * call.grad_stride + value);
  }
#pragma unroll
  for (int pass = 0; pass < kScanPasses; ++pass) {
    const int row = RowOfPass(pass);
    const Floats<8> read = Load<Bf16, 8>(reads.At(row, column / 8), 0), &z = all_z[pass];
    const float inverse = rsqrtf(HeadDot(read, read) / kFusedDeltaDim + call.epsilon);
    Floats<8> out, &grad = all_grad[pass];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float logistic = Logistic(z[i]), silu = z[i] * logistic;
      out[i] =
          read[i] * inverse * norm[i] * (kBackward ? grad[i] * SiluSlope(z[i], logistic) : silu);
      grad[i] *= norm[i] * silu;
    }
    const int place = kBackward ? head.z() + column : value;
    if (row < chunk.rest)
      Store<Bf16, 8>(call.out, (chunk.row + row) * call.out_stride + place, out);
    if (!kBackward) continue;
    const float pull = HeadDot(read, grad) / kFusedDeltaDim * inverse * inverse;
#pragma unroll
    for (int i = 0; i < 8; ++i) grad[i] = (grad[i] - read[i] * pull) * inverse;
    Store<Bf16, 8>(head.In(call.grad_reads, kChunkValues), row * kFusedDeltaDim + column, grad);
  }
}

// With kBackward it is the first part of the backward pass, and keeps what the rest needs.
template <bool kBackward>
__global__ void __launch_bounds__(kScanThreads) DeltaScanKernel(DeltaSlabCall call) {
  ScanMemory& shared = *Shared<ScanMemory>();
  const Gates& gates = shared.gates;
  ByKey state;
  MoveState(call, call.matrices, state, [](float& x, float stored) { x = stored; });
  for (int64_t chunk = call.starts[blockIdx.x]; chunk < call.starts[blockIdx.x + 1]; ++chunk) {
    const ChunkHead head(call, chunk);
    if (kBackward) StoreRows(head.In(call.states, kStateValues), state);
    shared.Fetch(head, head.values());

    ByRow sides = {}, writes = {}, reads = {};
    AddDotProducts(sides, shared.k, Operand(state));
    ForEachValue(sides, [&](float& x, int, int row) { x *= -gates.FromStart(row); });
    AddTransposed(shared.rows, sides);
    ForEachValue(sides, [&](float& x, int, int row) { x *= gates.beta[row]; });
    AddDotProducts(writes, shared.inverse, Operand(sides));
    AddDotProducts(writes, shared.inverse_rest, Operand(sides));
    AddDotProducts(reads, shared.q, Operand(state));
    ForEachValue(reads, [&](float& x, int, int row) { x *= gates.FromStart(row); });
    AddDotProducts(reads, shared.scores, Operand(writes));
    WriteTransposed(shared.rows, reads);
    if (kBackward) WriteTransposed(shared.writes, writes);
    ForEachValue(writes, [&](float& x, int, int row) { x *= gates.ToEnd(row); });
    ForEachValue(state, [decay = gates.OverChunk()](float& x, int, int) { x *= decay; });
    AddWeightedRows(state, shared.k, Operand(writes));

    __syncthreads();
    Gate<kBackward>(head, shared.rows);
    if (kBackward) CopyOut(shared.writes, head.In(call.writes, kChunkValues));
  }
  if (!kBackward) MoveState(call, call.matrices, state, [](float x, float& stored) { stored = x; });
}

// Takes the state's gradient back through the chunks, and gives that of the values.
__global__ void __launch_bounds__(kScanThreads) DeltaScanBackwardKernel(DeltaSlabCall call) {
  ScanMemory& shared = *Shared<ScanMemory>();
  const Gates& gates = shared.gates;
  ByKey grad;
  MoveState(call, call.grad_matrices, grad, [](float& x, float stored) { x = stored; });
  for (int64_t chunk = call.starts[blockIdx.x + 1] - 1; chunk >= call.starts[blockIdx.x]; --chunk) {
    const ChunkHead head(call, chunk);
    StoreRows(head.In(call.grad_states, kStateValues), grad);
    shared.Fetch(head, head.In(call.grad_reads, kChunkValues));

    ByRow writes = {}, values = {};  // Their gradients.
    AddDotProducts(writes, shared.k, Operand(grad));
    ForEachValue(writes, [&](float& x, int, int row) { x *= gates.ToEnd(row); });
    AddWeightedRows(writes, shared.scores, Transposed(shared.rows, nullptr));
    ForEachValue(grad, [decay = gates.OverChunk()](float& x, int, int) { x *= decay; });
    AddWeightedRows<2>(grad, shared.q,
                       Transposed(shared.rows, [&](int row) { return gates.FromStart(row); }));
    AddWeightedRows(values, shared.inverse, Operand(writes));
    AddWeightedRows(values, shared.inverse_rest, Operand(writes));
    ForEachValue(values, [&](float& x, int, int row) { x *= gates.beta[row]; });
    WriteTransposed(shared.rows, values);
    ForEachValue(values, [&](float& x, int, int row) { x *= -gates.FromStart(row); });
    AddWeightedRows(grad, shared.k, Operand(values));

    __syncthreads();
    CopyOut(shared.rows, head.In(call.grad_values, kChunkValues));
  }
  MoveState(call, call.grad_matrices, grad, [](float x, float& stored) { stored = x; });
}

}  // namespace
}  // namespace cohort::kernels::cuda
