#pragma once

#include "kernels/choices.h"
#include "kernels/cuda/cudnn_attention.h"
#include "kernels/packed_plan.h"

namespace cohort::kernels {

// One call of packed attention by cuDNN or by LibTorch's flash attention, in the plan's one or two
// passes. Its heads fit the tensor cores. The arguments must outlive it.
class LibraryAttention {
 public:
  // `out_stride` is between the rows of the output.
  LibraryAttention(Provider provider, const Qkv& qkv, const PackedPlan& plan,
                   const AttentionOptions& options, int out_stride);

  // Neither library has a soft-cap. Cohort's own kernel suits every call.
  bool Suits(bool backward) const;

  // Flash attention makes its own output, which has no margins.
  AttentionOutput Forward(Margins margins) const;
  Qkv Backward(const at::Tensor& grad_out, const AttentionOutput& output) const;

 private:
  int width() const { return Size(qkv_.q, 1) * Size(qkv_.q, 2); }
  Qkv InputsOf(const LibraryPass& pass) const;
  cuda::CudnnShape ShapeOf(const LibraryPass& pass, bool backward) const;
  // `lse` is [tokens, heads]. With `grad_out` it returns the gradients.
  Qkv RunCudnn(const LibraryPass& pass, const at::Tensor& out, const at::Tensor& lse,
               const at::Tensor& grad_out = {}) const;
  AttentionOutput ForwardPass(const LibraryPass& pass, Margins margins) const;
  Qkv BackwardPass(const LibraryPass& pass, const at::Tensor& grad_out,
                   const AttentionOutput& output) const;
  Qkv SumPromptCopies(const Qkv& grad) const;

  const Provider provider_;
  const Qkv& qkv_;
  const PackedPlan& plan_;
  const std::vector<LibraryPass>& passes_;
  AttentionOptions options_;
  const int out_stride_;
};

}  // namespace cohort::kernels
