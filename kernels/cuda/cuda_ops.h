#pragma once

#include "kernels/cuda/calls.h"
#include "kernels/cuda/cudnn_attention.h"
#include "kernels/ops.h"

namespace cohort::kernels {

// Allocates each op's results and launches its kernels on the calling thread's stream.
class CudaOps : public Ops {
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
  void Dequantize(const QuantizedMatrix& matrix, const at::Tensor& out) const override;
  void AddQuantizedProduct(const at::Tensor& x, const QuantizedMatrix& matrix,
                           const at::Tensor& sum) const override;
  at::Tensor ExpertProduct(const at::Tensor& x, const Experts& experts, const at::Tensor& ends,
                           ExpertPass pass) const override;
  at::Tensor LowRankByRow(const at::Tensor& x, const FactorTable& table, const at::Tensor& adapters,
                          int64_t outputs) const override;
  at::Tensor DeltaNetStep(const at::Tensor& joined, const DeltaNetWeights& weights,
                          const DeltaStates& states, const at::Tensor& sources,
                          const at::Tensor& targets, Margins margins) const override;

  Samples Sample(const at::Tensor& logits, const at::Tensor& keys,
                 const SamplingOptions& options) const override;
  TokenLogProbs FusedLogProbs(const at::Tensor& hidden, const at::Tensor& weight,
                              const at::Tensor& targets, const LogitOptions& options,
                              bool with_grad) const override;

  at::Tensor DecodeAttention(const at::Tensor& q, const KvPages& cache, const DecodeLayout& layout,
                             const AttentionOptions& options, Margins margins) const override;
  AttentionOutput PackedAttention(const Qkv& qkv, const PackedPlan& plan,
                                  const AttentionOptions& options) const override;
  Qkv PackedAttentionBackward(const at::Tensor& grad_out, const Qkv& qkv,
                              const AttentionOutput& output, const PackedPlan& plan,
                              const AttentionOptions& options) const override;

 protected:
  // Tests replace these, to run the kernels without a GPU.
  virtual void Launch(const cuda::KernelCall& call, at::Device device) const;
  virtual int Multiprocessors(at::Device device) const;
  virtual bool IsHopper(at::Device device) const;
  virtual std::optional<int64_t> CudnnWorkspace(const cuda::CudnnShape& shape,
                                                at::Device device) const;
  virtual void LaunchCudnn(const cuda::CudnnCall& call, at::Device device) const;

 private:
  // Fills `output`, or with `grad` reads it and fills that. False if cuDNN does not suit the call.
  bool TryCudnn(const Qkv& qkv, const PackedPlan& plan, const AttentionOptions& options,
                AttentionOutput& output, const at::Tensor& grad_out = {},
                Qkv* grad = nullptr) const;
  Qkv SumPromptCopies(const Qkv& grad, const PackedPlan& plan) const;
};

}  // namespace cohort::kernels
