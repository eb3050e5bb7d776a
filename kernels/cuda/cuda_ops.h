#pragma once

#include <driver_types.h>

#include "kernels/choices.h"
#include "kernels/cuda/calls.h"
#include "kernels/ops.h"

namespace cohort::kernels {

// Allocates each op's results and launches its kernels on the calling thread's stream.
class CudaOps : public Ops {
 public:
  // `choices` must outlive this.
  explicit CudaOps(const Choices& choices) : choices_(choices) {}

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
  Routing Route(const at::Tensor& logits, const at::Tensor& given, int count,
                bool renormalize) const override;
  at::Tensor CollectPairs(const at::Tensor& x, const at::Tensor& places,
                          const at::Tensor& weights) const override;
  at::Tensor LowRankByRow(const at::Tensor& x, const FactorTable& table, const at::Tensor& adapters,
                          int64_t outputs) const override;
  at::Tensor DeltaNetStep(const at::Tensor& joined, const DeltaNetWeights& weights,
                          const DeltaStates& states, const at::Tensor& sources,
                          const at::Tensor& targets, Margins margins) const override;

  Samples Sample(const at::Tensor& logits, const at::Tensor& keys,
                 const SamplingOptions& options) const override;
  TokenLogProbs FusedLogProbs(const at::Tensor& hidden, const Matrix& weight,
                              const at::Tensor& targets, const LogitOptions& options,
                              bool with_grad) const override;

  at::Tensor DecodeAttention(const at::Tensor& q, const KvPages& cache, const DecodeLayout& layout,
                             const AttentionOptions& options, Margins margins) const override;
  AttentionOutput PackedAttention(const Qkv& qkv, const PackedPlan& plan,
                                  const AttentionOptions& options) const override;
  Qkv PackedAttentionBackward(const at::Tensor& grad_out, const Qkv& qkv,
                              const AttentionOutput& output, const PackedPlan& plan,
                              const AttentionOptions& options) const override;

 private:
  // The first of the choices that suits the call.
  Provider AttentionFor(const Qkv& qkv, const PackedPlan& plan, const AttentionOptions& options,
                        bool backward) const;

  const Choices& choices_;
};

// Whether a provider's packed attention takes this call, whose heads fit the tensor cores.
bool AttentionSuits(Provider provider, const Qkv& qkv, const PackedPlan& plan,
                    const AttentionOptions& options, bool backward);

// On the calling thread's stream.
void Launch(const cuda::KernelCall& call, at::Device device);

int GpuAttribute(cudaDeviceAttr attribute, at::Device device);
bool IsHopper(at::Device device);

}  // namespace cohort::kernels
