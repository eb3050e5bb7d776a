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
                           ExpertPass pass, const at::Tensor& rows) const override;
  Routing Route(const at::Tensor& logits, const RouteOptions& options) const override;
  at::Tensor RouteBackward(const PairInputs& pairs, const at::Tensor& logits,
                           const Routing& routing, const at::Tensor& weights,
                           bool renormalize) const override;
  at::Tensor CollectPairs(const at::Tensor& x, const at::Tensor& places,
                          const at::Tensor& weights) const override;
  at::Tensor GatedWithLowRank(const at::Tensor& gate_up, Activation activation, const at::Tensor& a,
                              int ranks, Margins margins) const override;
  void LowRankBackward(const at::Tensor& grad, const LowRankSite& site,
                       const at::Tensor& out) const override;
  at::Tensor GatedLowRankBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                  Activation activation, const LowRankSite& site,
                                  Margins margins) const override;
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

  at::Tensor DecodeAttention(const NewTokens& tokens, const KvPages& cache,
                             const DecodeLayout& layout, const AttentionOptions& options,
                             Margins margins) const override;
  void StoreInCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots) const override;
  at::Tensor AttendToCache(const at::Tensor& q, const KvPages& cache, const DecodeLayout& layout,
                           const AttentionOptions& options, Margins margins) const override;
  AttentionOutput PackedAttention(const Qkv& qkv, const PackedPlan& plan,
                                  const AttentionOptions& options, Margins margins) const override;
  Qkv PackedAttentionBackward(const at::Tensor& grad_out, const Qkv& qkv,
                              const AttentionOutput& output, const PackedPlan& plan,
                              const AttentionOptions& options) const override;

 private:
  // The first of the choices that suits the call.
  Provider AttentionFor(const Qkv& qkv, const PackedPlan& plan, const AttentionOptions& options,
                        int out_stride, bool backward) const;

  const Choices& choices_;
};

// The parts of calls that several kernels share.
cuda::Pages PagesOf(const KvPages& cache);
cuda::RotaryCall RotaryCall(const at::Tensor& joined, const HeadLayout& layout,
                            const Rotary& rotary);
cuda::GateCall GateCall(const at::Tensor& gate_up, const at::Tensor& grad, Activation activation,
                        const at::Tensor& out);

// On the calling thread's stream.
void Launch(const cuda::KernelCall& call, at::Device device);

int GpuAttribute(cudaDeviceAttr attribute, at::Device device);
bool IsHopper(at::Device device);

}  // namespace cohort::kernels
