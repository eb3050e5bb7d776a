#pragma once

#include <compare>
#include <cstdint>
#include <optional>

#include "kernels/cuda/calls.h"

// cuDNN's attention over bfloat16 sequences that lie end to end. Its causal mask is aligned to each
// sequence's last query and last key. ATen's own way into cuDNN aligns it to the first, which is
// wrong after a shared prompt.
namespace cohort::kernels::cuda {

// cuDNN compiles a plan for each of these, so the sizes are upper bounds, rounded to few values.
struct CudnnShape {
  bool backward, causal;
  int heads, kv_heads, head_dim;
  int out_stride;  // Between the rows of the output, and of its gradient.
  float scale;
  int window;  // 0 is unlimited.
  int sequences, longest, queries, keys;

  auto operator<=>(const CudnnShape&) const = default;
};

struct CudnnCall {
  CudnnShape shape;
  const int *query_lengths, *key_lengths;  // [sequences]. Spare ones are empty.
  // [sequences + 1]: the element at which each sequence starts in q, k, lse and the output.
  const int64_t *query_offsets, *key_offsets, *lse_offsets, *out_offsets;
  void *q, *k, *v, *out;
  float* lse;  // [tokens, heads]
  void *grad_out, *grad_q, *grad_k, *grad_v;
  void* workspace;
};

// Empty, with one warning, if cuDNN cannot run this shape on the current device.
std::optional<int64_t> CudnnWorkspaceBytes(const CudnnShape& shape);

// Queues a call whose shape has a workspace size. Throws if cuDNN refuses it.
void RunCudnn(const CudnnCall& call, Stream stream);

}  // namespace cohort::kernels::cuda
