#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/decode_attention.h"
#include "kernels/delta_net.h"
#include "kernels/experts.h"
#include "kernels/layer_ops.h"
#include "kernels/logits.h"
#include "kernels/low_rank.h"
#include "kernels/packed_attention.h"
#include "kernels/products.h"
#include "kernels/quantized.h"
#include "kernels/routing.h"
#include "kernels/row_adapters.h"

namespace cohort::kernels {

// One implementation of every op. This class holds the plain ATen twins, which run on any device.
// A subclass overrides them with kernels, and leaves to the twin what its kernels do not cover.
// The contracts are those of the free functions, which check the arguments and then come here.
class Ops {
 public:
  virtual ~Ops() = default;

  virtual NormOutput AddRmsNorm(const at::Tensor& x, const at::Tensor& residual, const Norm& norm,
                                Margins margins = {}) const;
  virtual at::Tensor AddRmsNormBackward(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                                        const at::Tensor& sum, const Norm& norm,
                                        Margins margins = {}) const;
  virtual Qkv SplitAndRotate(const at::Tensor& joined, const HeadLayout& layout,
                             const Rotary& rotary, const KvPages* cache,
                             const at::Tensor& slots) const;
  virtual at::Tensor SplitAndRotateBackward(const Qkv& grad, const at::Tensor& joined,
                                            const HeadLayout& layout, const Rotary& rotary,
                                            Margins margins = {}) const;
  virtual at::Tensor GatedActivation(const at::Tensor& gate_up, Activation activation,
                                     Margins margins = {}) const;
  virtual at::Tensor GatedActivationBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                             Activation activation, Margins margins = {}) const;
  virtual at::Tensor Dropout(const at::Tensor& x, const at::Tensor& keys, uint64_t salt,
                             float probability) const;
  virtual void Product(const at::Tensor& x, const Matrix& matrix, const at::Tensor& out,
                       const ProductOptions& options) const;
  virtual void Dequantize(const QuantizedMatrix& matrix, const at::Tensor& out) const;
  virtual void AddQuantizedProduct(const at::Tensor& x, const QuantizedMatrix& matrix,
                                   const at::Tensor& sum) const;
  virtual at::Tensor ExpertProduct(const at::Tensor& x, const Experts& experts,
                                   const at::Tensor& ends, ExpertPass pass,
                                   const at::Tensor& rows = {}) const;
  virtual Routing Route(const at::Tensor& logits, const RouteOptions& options) const;
  virtual at::Tensor RouteBackward(const PairInputs& pairs, const at::Tensor& logits,
                                   const Routing& routing, const at::Tensor& weights,
                                   bool renormalize) const;
  virtual at::Tensor CollectPairs(const at::Tensor& x, const at::Tensor& places,
                                  const at::Tensor& weights) const;
  virtual at::Tensor GatedWithLowRank(const at::Tensor& gate_up, Activation activation,
                                      const at::Tensor& a, int ranks, Margins margins) const;
  virtual void LowRankBackward(const at::Tensor& grad, const LowRankSite& site,
                               const at::Tensor& out) const;
  virtual at::Tensor GatedLowRankBackward(const at::Tensor& grad, const at::Tensor& gate_up,
                                          Activation activation, const LowRankSite& site,
                                          Margins margins) const;
  virtual at::Tensor LowRankByRow(const at::Tensor& x, const FactorTable& table,
                                  const at::Tensor& adapters, int64_t outputs) const;
  virtual at::Tensor DeltaNetStep(const at::Tensor& joined, const DeltaNetWeights& weights,
                                  const DeltaStates& states, const at::Tensor& sources,
                                  const at::Tensor& targets, Margins margins = {}) const;

  virtual Samples Sample(const at::Tensor& logits, const at::Tensor& keys,
                         const SamplingOptions& options) const;
  virtual TokenLogProbs FusedLogProbs(const at::Tensor& hidden, const Matrix& weight,
                                      const at::Tensor& targets, const LogitOptions& options,
                                      bool with_grad) const;

  virtual at::Tensor DecodeAttention(const NewTokens& tokens, const KvPages& cache,
                                     const DecodeLayout& layout, const AttentionOptions& options,
                                     Margins margins = {}) const;
  // Its last two steps, where no kernel does all three.
  virtual void StoreInCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots) const;
  virtual at::Tensor AttendToCache(const at::Tensor& q, const KvPages& cache,
                                   const DecodeLayout& layout, const AttentionOptions& options,
                                   Margins margins = {}) const;
  virtual AttentionOutput PackedAttention(const Qkv& qkv, const PackedPlan& plan,
                                          const AttentionOptions& options,
                                          Margins margins = {}) const;
  virtual at::Tensor AttendAfterCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots,
                                      const PackedPlan& plan,
                                      const AttentionOptions& options) const;
  virtual Qkv PackedAttentionBackward(const at::Tensor& grad_out, const Qkv& qkv,
                                      const AttentionOutput& output, const PackedPlan& plan,
                                      const AttentionOptions& options) const;
};

const Ops& ReferenceOps();
const Ops& FusedOps(at::Device device);

// How many rows FusedLogProbs takes at a time, if it needs `bytes_per_logit` of scratch memory.
int64_t LogitChunkRows(int64_t vocabulary, int bytes_per_logit, at::Device device);

}  // namespace cohort::kernels
