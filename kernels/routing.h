#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/layer_ops.h"

// Which experts the tokens take. A *pair* is a token with one of its experts, and a pair's *place*
// is its row in the order of experts and then of tokens. A CUDA graph can capture these ops.
namespace cohort::kernels {

// Indexes are int64.
struct Routing {
  at::Tensor chosen;  // [tokens, count]: experts, the likeliest first unless they were given.
  at::Tensor shares;  // [tokens, count] float32
  at::Tensor places;  // [tokens, count]
  at::Tensor tokens;  // Of each place.
  at::Tensor ends;    // As ExpertProduct takes them.
};

struct RouteOptions {
  int count = 1;
  bool renormalize = false;  // Shares are a softmax over the chosen experts, and not over all.
  // [tokens, count] of uint8 or int16, whose rows may lie apart: the choice, and where to note it.
  // Either may be undefined.
  at::Tensor given, record;
};

// logits: [tokens, experts] float32.
Routing Route(const at::Tensor& logits, const RouteOptions& options);

// What the experts' results were made of, by place.
struct PairInputs {
  at::Tensor gate_up;
  Activation activation;
  at::Tensor grad_gated;  // The gradient of their activation, as if each had a weight of 1.
};

// The gradient of the logits, in the type of the pairs. `weights` are the shares, each times any
// constant.
at::Tensor RouteBackward(const PairInputs& pairs, const at::Tensor& logits, const Routing& routing,
                         const at::Tensor& weights, bool renormalize);

// Adds up each token's rows of x: [places, width] in float32. `weights` is float32, with the
// shape of `places`.
at::Tensor CollectPairs(const at::Tensor& x, const at::Tensor& places, const at::Tensor& weights);

}  // namespace cohort::kernels
