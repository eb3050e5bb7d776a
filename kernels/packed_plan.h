#pragma once

#include <array>
#include <map>
#include <vector>

#include "kernels/packed_attention.h"

namespace cohort::kernels {

// The segments as the GPU reads them: int32 tensors on the plan's device.
struct PackedTables {
  at::Tensor blocks;  // [blocks, the fields of cuda::TokenBlock]
  at::Tensor tokens;  // [tokens, the fields of cuda::PackedToken]

  // Flash attention and cuDNN take one sequence of keys for each segment, with a copy of its
  // prefix.
  at::Tensor query_starts, key_starts;  // [segments + 1]
  at::Tensor key_rows;                  // The row that each key copies. Undefined if none repeats.
  int most_queries = 0, most_keys = 0, keys = 0;
  bool suits_flash = false;
  // [2, sequences]: of queries and of keys, padded with zeros. Undefined unless cuDNN suits.
  at::Tensor cudnn_lengths;
};

struct PackedPlan {
  // [3, sequences + 1] int64: the element at which each sequence starts in q, in k and in lse.
  const at::Tensor& CudnnOffsets(int heads, int kv_heads, int head_dim) const;

  std::vector<Segment> segments;
  std::vector<Span> spans;
  int tokens = 0, cached = 0;
  at::Tensor new_rows;
  bool training = true;
  PackedTables tables;
  mutable std::map<std::array<int, 3>, at::Tensor> cudnn_offsets;
};

// The kernels are causal, so plain ATen writes the spans' rows of `out` again, and adds their share
// to `grad`.
void AttendWithinSpans(const Qkv& qkv, const PackedPlan& plan, const AttentionOptions& options,
                       const at::Tensor& out);
void AttendWithinSpansBackward(const at::Tensor& grad_out, const Qkv& qkv, const PackedPlan& plan,
                               const AttentionOptions& options, const Qkv& grad);

}  // namespace cohort::kernels
