#pragma once

#include "kernels/ops.h"

namespace cohort::kernels {

// Kernels for the CPU, on LibTorch's threads. Results do not depend on how many there are.
class CpuOps final : public Ops {
 public:
  NormOutput AddRmsNorm(const at::Tensor& x, const at::Tensor& residual, const Norm& norm,
                        Margins margins) const override;
  at::Tensor AddRmsNormBackward(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                                const at::Tensor& sum, const Norm& norm,
                                Margins margins) const override;
  Qkv SplitAndRotate(const at::Tensor& joined, const HeadLayout& layout, const Rotary& rotary,
                     const KvPages* cache, const at::Tensor& slots) const override;
  at::Tensor SplitAndRotateBackward(const Qkv& grad, const at::Tensor& joined,
                                    const HeadLayout& layout, const Rotary& rotary,
                                    Margins margins) const override;
  at::Tensor GatedActivation(const at::Tensor& gate_up, Activation activation,
                             Margins margins) const override;
  at::Tensor GatedActivationBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                     Activation activation, Margins margins) const override;
  at::Tensor Dropout(const at::Tensor& x, const at::Tensor& keys, uint64_t salt,
                     float probability) const override;
  void Product(const at::Tensor& x, const Matrix& matrix, const at::Tensor& out,
               const ProductOptions& options) const override;
  void AddQuantizedProduct(const at::Tensor& x, const QuantizedMatrix& matrix,
                           const at::Tensor& sum) const override;
  void Dequantize(const QuantizedMatrix& matrix, const at::Tensor& out) const override;
  at::Tensor DeltaNetStep(const at::Tensor& joined, const DeltaNetWeights& weights,
                          const DeltaStates& states, const at::Tensor& sources,
                          const at::Tensor& targets, Margins margins) const override;

  Samples Sample(const at::Tensor& logits, const at::Tensor& keys,
                 const SamplingOptions& options) const override;
  TokenLogProbs FusedLogProbs(const at::Tensor& hidden, const Matrix& weight,
                              const at::Tensor& targets, const LogitOptions& options,
                              bool with_grad) const override;

  void StoreInCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots) const override;
  at::Tensor AttendToCache(const at::Tensor& q, const KvPages& cache, const DecodeLayout& layout,
                           const AttentionOptions& options, Margins margins) const override;
  AttentionOutput PackedAttention(const Qkv& qkv, const PackedPlan& plan,
                                  const AttentionOptions& options, Margins margins) const override;
  at::Tensor AttendAfterCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots,
                              const PackedPlan& plan,
                              const AttentionOptions& options) const override;
  Qkv PackedAttentionBackward(const at::Tensor& grad_out, const Qkv& qkv,
                              const AttentionOutput& output, const PackedPlan& plan,
                              const AttentionOptions& options) const override;

  // FullAttention without autograd, for an even head_dim whose values are adjacent.
  static at::Tensor WindowAttention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v);
};

}  // namespace cohort::kernels
