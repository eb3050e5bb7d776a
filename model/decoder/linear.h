#pragma once

#include <ATen/core/Tensor.h>

#include "model/decoder/adapter_weights.h"

namespace cohort {

// The adapter that one pass runs under.
struct LoraPass {
  const AdapterWeights* weights = nullptr;  // Null for the base model.
  at::Tensor dropout_keys;                  // [tokens] int64. Undefined for no dropout.
};

// A frozen projection, with the adapter's low-rank product beside it.
struct Linear {
  // What Backward needs from Forward.
  struct Saved {
    at::Tensor input;
    at::Tensor low_rank;  // [tokens, at least modules * rank]
  };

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

  int layer = 0;
  Projection projection = kQkv;
  at::Tensor weight;  // [outputs, inputs]
  at::Tensor bias;    // [outputs], or undefined.
};

}  // namespace cohort
