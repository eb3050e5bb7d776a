#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <vector>

#include "kernels/low_rank.h"
#include "model/decoder/adapter_table.h"
#include "model/decoder/base_matrix.h"

namespace cohort {

// Rows of a batch whose products are kept from one pass for another under the same adapter.
struct KeptProducts {
  struct Run {
    int64_t row = 0;   // The first, in the batch.
    int64_t slot = 0;  // Its row in `by_site`.
    int64_t count = 0;
  };

  std::span<const at::Tensor> by_site;  // [slots, outputs]. Undefined where a site's are not kept.
  std::vector<Run> runs;                // In the order of their rows.
  bool known = false;                   // The pass reads them. Otherwise it writes them.
};

// The adapter that one pass runs under.
struct LoraPass {
  const AdapterWeights* weights = nullptr;  // Null for the base model.
  at::Tensor dropout_keys;                  // [tokens] int64. Undefined for no dropout.
  // For decoding, in place of `weights`: each row's number in the table, as [rows] int32.
  const AdapterTable* table = nullptr;
  at::Tensor row_adapters;
  std::shared_ptr<const KeptProducts> kept;  // May be null.
};

// The frozen product of one LinearSite, with the adapter's low-rank product beside it.
class Linear {
 public:
  // What Backward needs from Forward.
  struct Saved {
    at::Tensor input;
    at::Tensor low_rank;  // [tokens, at least modules * rank]
  };

  // A gated activation beside the product, which one kernel does together with the adapter's work.
  struct Gate {
    at::Tensor gate_up;
    kernels::Activation activation;
  };

  static absl::StatusOr<Linear> Load(const ModelConfig& config, int index, const LinearSite& site,
                                     const AdapterRoom& room, WeightSource& weights);
  // bias: [outputs], or undefined.
  Linear(int site, BaseMatrix weight, at::Tensor bias = {})
      : site_(site), weight_(std::move(weight)), bias_(std::move(bias)) {}

  // The weights with the room around them, for an AdapterSlot.
  const at::Tensor& with_room() const { return weight_.with_room(); }

  // An input, or a gradient, that has these margins takes one large product and no second pass.
  kernels::Margins InputMargins(const LoraPass& lora) const;
  kernels::Margins GradientMargins(const LoraPass& lora) const;

  // x: [tokens, inputs] gives [tokens, outputs]. Without `result` it only fills `saved`.
  at::Tensor Forward(const at::Tensor& x, const LoraPass& lora, Saved& saved,
                     bool result = true) const;
  // The same for the gate's result.
  at::Tensor Forward(const Gate& gate, const LoraPass& lora, Saved& saved, bool result) const;

  // Adds the adapter's gradient to the flat buffer `gradient`. With `result` it returns that of the
  // input, which has `margins`.
  at::Tensor Backward(const at::Tensor& grad, const LoraPass& lora, const Saved& saved,
                      const at::Tensor& gradient, bool result = true,
                      kernels::Margins margins = {}) const;
  // The same from the gradient of the gate's result, where this product gave its gate_up.
  at::Tensor Backward(const at::Tensor& grad, const Gate& gate, const LoraPass& lora,
                      const Saved& saved, const at::Tensor& gradient, bool result) const;

 private:
  // With the bias and the adapter's term, if `low_rank` is defined. Rows that are known are copied.
  at::Tensor Product(const BaseMatrix& weight, const at::Tensor& x, const KeptProducts* kept,
                     const at::Tensor& low_rank = {}, const at::Tensor& b = {}) const;
  // Forward's result, once `saved` is filled.
  at::Tensor Finish(const LoraPass& lora, const Saved& saved) const;
  kernels::LowRankSite SiteOf(const LoraPass& lora, const Saved& saved, const at::Tensor& gradient,
                              bool folds) const;
  // The rest of Backward, from grad @ B. Without `out` it gives no gradient of the input.
  void FinishBackward(const at::Tensor& grad, const at::Tensor& grad_low_rank, const LoraPass& lora,
                      const Saved& saved, const at::Tensor& gradient, const at::Tensor& out) const;
  void BackwardWithDropout(const at::Tensor& grad, const at::Tensor& grad_low_rank,
                           const LoraPass& lora, const Saved& saved, const at::Tensor& gradient,
                           const at::Tensor& out) const;

  int site_;
  BaseMatrix weight_;
  at::Tensor bias_;
};

}  // namespace cohort
