#pragma once

#include <ATen/core/Tensor.h>

#include "model/lora/adapter.h"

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
    at::Tensor low_rank;  // [tokens, modules * rank]
  };

  // x: [tokens, inputs] gives [tokens, outputs].
  at::Tensor Forward(const at::Tensor& x, const LoraPass& lora, Saved& saved) const;

  // Adds the adapter's gradient to the flat buffer `gradient`, and returns that of the input.
  at::Tensor Backward(const at::Tensor& grad, const LoraPass& lora, const Saved& saved,
                      const at::Tensor& gradient) const;

  int layer = 0;
  Projection projection = kQkv;
  at::Tensor weight;  // [outputs, inputs]
  at::Tensor bias;    // [outputs], or undefined.
};

}  // namespace cohort
