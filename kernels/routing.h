#pragma once

#include <ATen/core/Tensor.h>

// Which experts the tokens take. A *pair* is a token with one of its experts, and a pair's *place*
// is its row in the order of experts and then of tokens. A CUDA graph can capture both ops.
namespace cohort::kernels {

// Indexes are int64.
struct Routing {
  at::Tensor chosen;  // [tokens, count]: experts, the likeliest first unless they were given.
  at::Tensor shares;  // [tokens, count] float32
  at::Tensor places;  // [tokens, count]
  at::Tensor pairs, tokens;  // Of each place.
  at::Tensor ends;           // As ExpertProduct takes them.
};

// logits: [tokens, experts] float32. `given` is undefined, or the choice. Shares are a softmax over
// all experts, or with `renormalize` over the chosen ones.
Routing Route(const at::Tensor& logits, const at::Tensor& given, int count, bool renormalize);

// Adds up each token's rows of x: [places, width] in float32. `weights` is float32, with the
// shape of `places`.
at::Tensor CollectPairs(const at::Tensor& x, const at::Tensor& places, const at::Tensor& weights);

}  // namespace cohort::kernels
