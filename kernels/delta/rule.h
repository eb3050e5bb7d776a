#pragma once

#include "kernels/delta/plan.h"

namespace cohort::kernels {

// Float32, with a matrix for each head of each chunk.
struct DeltaInputs {
  at::Tensor q, k;             // [chunks * heads, length, key_dim]
  at::Tensor v;                // [chunks * heads, length, value_dim]
  at::Tensor beta, log_decay;  // [chunks * heads, length, 1]. Both are 0 in padding.
};

// The gated delta rule over one slab. Within a chunk it is a triangular system, which is solved for
// all chunks at once, so that only the state passes from step to step.
class DeltaRule {
 public:
  // Advances state: [runs * heads, key_dim, value_dim] to the slab's end.
  DeltaRule(const DeltaSlab& slab, DeltaInputs inputs, const at::Tensor& state);

  const at::Tensor& output() const { return output_; }

  // Takes the gradient of the state from the slab's end back to its start.
  DeltaInputs Backward(const at::Tensor& grad_output, const at::Tensor& grad_state) const;

 private:
  at::Tensor Of(const DeltaSlab::Step& step, const at::Tensor& all) const {
    return all.narrow(0, step.first * heads_, step.count * heads_);
  }

  const DeltaSlab& slab_;
  const DeltaInputs in_;
  const int64_t heads_;
  // The decay from row j to row i, or 0 for i < j. Then from the chunk's start, to its end, and
  // over all of it.
  at::Tensor between_, from_start_, to_end_, over_chunk_;
  at::Tensor overlaps_;  // Of each key with the earlier ones, decayed.
  at::Tensor scores_;    // Of each query with the keys up to its own, decayed.
  at::Tensor inverse_;   // Of I + beta * overlaps.
  at::Tensor reads_;     // What each write takes off the chunk's first state.
  at::Tensor writes_;    // What each key adds to the state.
  at::Tensor keys_at_end_, starts_, output_;
};

}  // namespace cohort::kernels
