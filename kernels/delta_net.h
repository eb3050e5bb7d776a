#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <vector>

#include "kernels/margins.h"

// Gated DeltaNet (arXiv 2412.06464) between its two projections. A row of `joined` holds q, k and v
// (the channels), then z, then b and a for each value head. The channels go through a causal
// depthwise convolution and SiLU, and q and k are scaled to the lengths key_dim^-0.5 and 1. Then,
// in float32 and for each value head:
//
//     S *= exp(-rate * softplus(a + bias));   S += sigmoid(b) k (v - S'k)';
//     out = RmsNorm(S'q) * silu(z)
namespace cohort::kernels {

struct DeltaNetWeights {
  int keys() const { return key_heads * key_dim; }
  int values() const { return value_heads * value_dim; }
  int channels() const { return 2 * keys() + values(); }
  int columns() const { return channels() + values() + 2 * value_heads; }
  // How many earlier rows the convolution reads.
  int history() const { return static_cast<int>(convolution.size(0)) - 1; }

  int key_heads = 0;  // Each serves a run of value heads.
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  float epsilon = 0;  // Of the output's norm.
  // All are float32.
  at::Tensor convolution;  // [history + 1, channels], with the newest row's last.
  at::Tensor rate, bias;   // [value_heads]
  at::Tensor norm;         // [value_dim]
};

// What sequences carry from row to row, in float32. Slot 0 holds zeros and is never written.
struct DeltaStates {
  at::Tensor matrices;  // [slots, value_heads, key_dim, value_dim]
  at::Tensor tails;     // [slots, history, channels]: the last rows before the convolution.
};

// One token of each sequence. Row i goes on from slot sources[i], and leaves its state in
// targets[i], which no other row reads. Both are int32. A target of 0 marks padding, which gives
// zeros. A CUDA graph can capture it.
at::Tensor DeltaNetStep(const at::Tensor& joined, const DeltaNetWeights& weights,
                        const DeltaStates& states, const at::Tensor& sources,
                        const at::Tensor& targets, Margins margins = {});

// Rows that go on from the slot `source`. That may be the target of another run, if that one starts
// from slot 0. With a target of 0, the last state is dropped.
struct DeltaRun {
  int begin = 0;
  int length = 0;
  int source = 0;
  int target = 0;
};

// Made on the host once for each batch. The runs cover all rows, and none is empty. A `fused` plan
// is for a GPU's kernels, and needs bfloat16 and FitsDeltaKernels. Any other runs as plain ATen.
// `slab_chunks` takes the place of DeltaSlabChunks, so that tests cross slabs with few rows.
struct DeltaPlan;
std::shared_ptr<const DeltaPlan> PlanDeltaNet(std::span<const DeltaRun> runs, int history,
                                              at::Device device, bool fused = false,
                                              int slab_chunks = 0);

// The states from which the backward pass computes each part again.
struct DeltaTape {
  DeltaStates slots;
  std::vector<DeltaStates> carried;
};

// Many tokens of each sequence, a chunk at a time. Without `states`,
// the slots last only for this call and its `tape`.
at::Tensor DeltaNet(const at::Tensor& joined, const DeltaNetWeights& weights, const DeltaPlan& plan,
                    const DeltaStates* states, DeltaTape* tape, Margins margins = {});

// The gradient of `joined`. That of a state which several runs go on from is their sum.
at::Tensor DeltaNetBackward(const at::Tensor& grad, const at::Tensor& joined,
                            const DeltaNetWeights& weights, const DeltaPlan& plan,
                            const DeltaTape& tape, Margins margins = {});

}  // namespace cohort::kernels
