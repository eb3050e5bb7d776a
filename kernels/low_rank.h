#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "kernels/layer_ops.h"

// LoRA's narrow products over many rows. Their time goes to reading the wide side, so each op reads
// that once, or takes it from the gated activation that makes it.
namespace cohort::kernels {

// GatedActivation, whose result times a' is in the first columns of its margins. Only the first
// `ranks` rows of a: [columns, width] are not zeros.
at::Tensor GatedWithLowRank(const at::Tensor& gate_up, Activation activation, const at::Tensor& a,
                            int ranks, Margins margins);

// What the gradient of one joined product meets.
struct LowRankSite {
  // Outputs that lie side by side, and share the ranks from `first_rank` on.
  struct Run {
    int first_output, first_rank;
    at::Tensor sum;  // [outputs, rank] float32: the gradient of their B so far.
  };

  at::Tensor low_rank;  // [tokens, at least all ranks]: the forward pass's x A'.
  at::Tensor b;         // [all outputs, columns], with zeros outside the runs' blocks.
  std::vector<Run> runs;
  float scale = 1;
};

// Writes grad @ b to out: [tokens, columns], and adds scale * grad' @ low_rank to each run's sum.
// Rows may lie apart.
void LowRankBackward(const at::Tensor& grad, const LowRankSite& site, const at::Tensor& out);

// The same for GatedActivationBackward's result, with `out` in the first columns of its margins.
at::Tensor GatedLowRankBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                Activation activation, const LowRankSite& site, Margins margins);

}  // namespace cohort::kernels
