#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/layer_ops.h"
#include "kernels/packed_attention.h"

namespace cohort::kernels {

// Where one decode step's rows keep their keys and values. A row is one sample's newest token. It
// attends to its group's prompt, which is cached once, and then to its own tokens, itself included.
// All tensors are int32 on the cache's device. The launch depends on their shapes alone, so a CUDA
// graph replays with new contents.
struct DecodeLayout {
  // [rows + 1]: group g has the rows group_starts[g] to group_starts[g + 1]. The used groups come
  // first; the others are empty. Rows from group_starts[rows] on are padding.
  at::Tensor group_starts;
  at::Tensor prompt_lengths;  // [rows], by group. A length may be 0.
  at::Tensor prompt_pages;    // [rows, most prompt pages], by group.
  at::Tensor own_lengths;     // [rows]. At least 1, or 0 for padding.
  at::Tensor own_pages;       // [rows, most own pages]
  int group_size = 1;         // The most rows that a group has.
  at::Tensor arrivals;        // [rows, heads]: zeros, which a kernel counts in and puts back.
};

// The rows as SplitAndRotate takes them. Without kv_heads, the cache has their keys already.
struct NewTokens {
  at::Tensor joined;
  HeadLayout heads;
  Rotary rotary;
  at::Tensor slots;  // Each is the last of its row's own.
};

// Rotates the rows, stores them in the cache and attends: [rows, heads, head_dim]. Padding rows
// give zeros, and may not be stored.
at::Tensor DecodeAttention(const NewTokens& tokens, const KvPages& cache,
                           const DecodeLayout& layout, const AttentionOptions& options,
                           Margins margins = {});

}  // namespace cohort::kernels
