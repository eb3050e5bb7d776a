#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/key_blocks.h"
#include "kernels/cpu/tensor_rows.h"
#include "kernels/packed_plan.h"

// Attention's tensors and plan, as one KV head's task sees them.
namespace cohort::kernels::cpu {

// Each task is worth a thread of its own.
inline constexpr int64_t kCostOfAHead = 1 << 16;

inline HeadShape ShapeOf(const at::Tensor& q, int64_t kv_heads, const AttentionOptions& options) {
  return {static_cast<int>(q.size(1) / kv_heads), static_cast<int>(q.size(2)), RowOf(q).is_bfloat16,
          options};
}

// From `head` on, in x: [tokens, heads, head_dim].
inline Rows HeadsFrom(const at::Tensor& x, int head) {
  return RowsIn(x).From(0, head * x.stride(1));
}

// Each segment without a prefix, together with those that continue it.
inline std::vector<std::span<const Segment>> Families(const PackedPlan& plan) {
  std::vector<std::span<const Segment>> families;
  for (const Segment& segment : plan.segments) {
    if (segment.prefix_length == 0) families.emplace_back(&segment, 0);
    families.back() = {families.back().data(), families.back().size() + 1};
  }
  return families;
}

}  // namespace cohort::kernels::cpu
