#pragma once

#include <array>
#include <map>
#include <vector>

#include "kernels/packed_attention.h"

namespace cohort::kernels {

// One call of flash attention or cuDNN, whose sequences of queries and of keys each lie end to end.
// Tensors are on the plan's device.
struct LibraryPass {
  // For cuDNN, as [4, sequences + 1] int64: the element at which each sequence starts in q, k, lse
  // and the output, whose rows have these widths.
  const at::Tensor& CudnnOffsets(const std::array<int, 4>& widths) const;

  bool causal = true;
  std::vector<int> queries = {0}, keys = {0};  // Where each sequence starts, and the last ends.
  int most_queries = 0, most_keys = 0;
  at::Tensor query_starts, key_starts;  // The same as int32.
  at::Tensor key_rows;                  // The row that each key copies. Undefined if none repeats.
  // [2, sequences] int32: of queries and of keys, padded with zeros. Only in training.
  at::Tensor cudnn_lengths;
  mutable std::map<std::array<int, 4>, at::Tensor> cudnn_offsets;
};

// The segments as the GPU reads them.
struct PackedTables {
  at::Tensor blocks;  // [blocks, the fields of cuda::TokenBlock] int32
  at::Tensor tokens;  // [tokens, the fields of cuda::PackedToken] int32

  // None if no library takes the batch. One has a sequence for each segment, with a copy of its
  // prefix. Of two, the first is within each segment, and the second has all of a prompt's samples
  // as one sequence of queries. That cannot have a window.
  std::vector<LibraryPass> passes;
  int longest = 0;  // Of the segments, with their prefixes.
  bool suits_flash = false;
};

struct PackedPlan {
  std::vector<Segment> segments;
  std::vector<Span> spans;
  int tokens = 0, cached = 0;
  at::Tensor new_rows;
  bool training = true;
  PackedTables tables;
};

// For AttendAfterCache: the keys and values of all the plan's rows.
Qkv KeysAfterCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots,
                   const PackedPlan& plan);

// The kernels are causal, so plain ATen writes the spans' rows of `out` again, and adds their share
// to `grad`.
void AttendWithinSpans(const Qkv& qkv, const PackedPlan& plan, const AttentionOptions& options,
                       const at::Tensor& out);
void AttendWithinSpansBackward(const at::Tensor& grad_out, const Qkv& qkv, const PackedPlan& plan,
                               const AttentionOptions& options, const Qkv& grad);

}  // namespace cohort::kernels
