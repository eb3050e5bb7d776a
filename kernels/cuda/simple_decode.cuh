#pragma once

#include "kernels/cuda/kv_pages.cuh"

// Decode attention for float32 and unusual head sizes: a warp for each query, which shares nothing.
// Its lanes take a page's keys to score them, and then the columns to add up the values.
namespace cohort::kernels::cuda {
namespace {

template <typename T>
__global__ void __launch_bounds__(kWarp) SimpleDecodeKernel(SimpleDecodeCall simple) {
  const CacheReader& call = simple.reader;
  static_assert(kPageTokens == kWarp);
  const int dim = call.shape.head_dim;
  const int row = blockIdx.x, kv_head = blockIdx.y / (call.shape.heads / call.shape.kv_heads);
  const int64_t query = (int64_t{row} * call.shape.heads + blockIdx.y) * dim;
  float* const weights = Shared<float>();
  float* const q = weights + kWarp;
  float* const out = q + dim;
  for (int d = Lane(); d < dim; d += kWarp) {
    q[d] = Load<T, 1>(simple.q, query + d)[0];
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
      const int64_t head = HeadAt(id * kPageTokens, call.shape.kv_heads, kv_head);
      float score = 0;
      for (int d = 0; d < dim; ++d)
        score += q[d] * ReadCached<T>(call.cache, head + Lane(), true, dim, d);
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
          mixed += weights[k] * ReadCached<T>(call.cache, head + k, false, dim, d);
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

void Run(const SimpleDecodeCall& call, Stream stream) {
  const HeadShape& shape = call.reader.shape;
  Launch(call.is_bf16 ? SimpleDecodeKernel<Bf16> : SimpleDecodeKernel<float>,
         dim3(call.reader.rows, shape.heads), kWarp, (kWarp + 2 * shape.head_dim) * sizeof(float),
         stream, call);
}

}  // namespace
}  // namespace cohort::kernels::cuda
