#pragma once

#include <ATen/core/Tensor.h>

#include "model/decoder/adapter_weights.h"
#include "model/weights/weight_source.h"

namespace cohort {

// The adapter that one pass runs under.
struct LoraPass {
  const AdapterWeights* weights = nullptr;  // Null for the base model.
  at::Tensor dropout_keys;                  // [tokens] int64. Undefined for no dropout.
};

// The frozen product of one LinearSite, with the adapter's low-rank product beside it. How the base
// weights are stored is its own affair.
class Linear {
 public:
  // What Backward needs from Forward.
  struct Saved {
    at::Tensor input;
    at::Tensor low_rank;  // [tokens, at least modules * rank]
  };

  // `prefix` stands before the site's parent in the checkpoint's names.
  static absl::StatusOr<Linear> Load(const std::string& prefix, int index, const LinearSite& site,
                                     const AdapterRoom& room, WeightSource& weights);
  // weight: [outputs, inputs]. bias: [outputs], or undefined.
  Linear(int site, at::Tensor weight, at::Tensor bias = {})
      : site_(site), weight_(std::move(weight)), bias_(std::move(bias)) {}

  // The weights with the room around them, for an AdapterSlot.
  const at::Tensor& with_room() const { return with_room_; }

  // An input, or a gradient, that has these margins takes one large product and no second pass.
  kernels::Margins InputMargins(const LoraPass& lora) const;
  kernels::Margins GradientMargins(const LoraPass& lora) const;

  // x: [tokens, inputs] gives [tokens, outputs]. Without `result` it only fills `saved`.
  at::Tensor Forward(const at::Tensor& x, const LoraPass& lora, Saved& saved,
                     bool result = true) const;

  // Adds the adapter's gradient to the flat buffer `gradient`. With `result` it returns that of the
  // input, whose rows may lie apart.
  at::Tensor Backward(const at::Tensor& grad, const LoraPass& lora, const Saved& saved,
                      const at::Tensor& gradient, bool result = true) const;

 private:
  int site_;
  at::Tensor weight_, bias_, with_room_;
};

}  // namespace cohort
