#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>

#include "kernels/layer_ops.h"

// Causal attention over sequences that are packed without padding, for prefill and training.
namespace cohort::kernels {

struct AttentionOptions {
  float scale = 1;
  float softcap = 0;  // Scores become softcap * tanh(score / softcap). 0 is none.
  int window = 0;     // A query sees keys with query - key < window. 0 is unlimited.
};

// The rows [begin, begin + length) continue the sequence whose start is in the rows
// [prefix_begin, prefix_begin + prefix_length). A prefix is always one whole earlier segment that
// has no prefix itself, and its samples follow it directly. Segments are not empty, and cover all
// rows in order.
struct Segment {
  int begin = 0;
  int length = 0;
  int prefix_begin = 0;
  int prefix_length = 0;
  int cached = 0;  // So many of its first rows have keys but no queries. For AttendAfterCache.
};

// Rows within one segment that also see each other ahead, as those of Gemma's images do.
struct Span {
  int begin = 0;
  int length = 0;
};

// Made on the host once per batch, and used by every layer on one thread. cuDNN takes seconds to
// compile for a new size of batch, which only training repays.
struct PackedPlan;
std::shared_ptr<const PackedPlan> PlanPackedAttention(std::span<const Segment> segments,
                                                      at::Device device, bool training = true,
                                                      std::span<const Span> spans = {});

struct AttentionOutput {
  at::Tensor out;  // [tokens, heads, head_dim]
  at::Tensor lse;  // [heads, tokens] float32, for the backward pass alone.
};

// The result has `margins` only if the kernel can write it so. A copy would cost what they save.
AttentionOutput PackedAttention(const Qkv& qkv, const PackedPlan& plan,
                                const AttentionOptions& options, Margins margins = {});

// Prefill for rows that continue what the cache holds. `qkv` and the result have only the plan's
// rows that are not cached, which the cache now holds too. slots: [all its rows] int64, where each
// segment begins a page and fills pages in order.
at::Tensor AttendAfterCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots,
                            const PackedPlan& plan, const AttentionOptions& options);

// The plan's rows that are not cached, as int64 on its device. Undefined if none is cached.
const at::Tensor& NewRows(const PackedPlan& plan);

// The rows of `grad_out` may lie apart, best as those of the output do.
Qkv PackedAttentionBackward(const at::Tensor& grad_out, const Qkv& qkv,
                            const AttentionOutput& output, const PackedPlan& plan,
                            const AttentionOptions& options);

}  // namespace cohort::kernels
