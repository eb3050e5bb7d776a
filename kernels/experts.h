#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/quantized.h"

namespace cohort::kernels {

// A matrix of [outputs, inputs] for each expert, one below the other.
struct Experts {
  bool is_quantized() const { return !values.defined(); }
  int64_t outputs() const { return (is_quantized() ? quantized.rows() : values.size(0)) / count; }
  int64_t inputs() const { return is_quantized() ? quantized.columns() : values.size(1); }

  int count = 0;
  at::Tensor values;  // In the activations' type. Undefined if `quantized` holds them.
  QuantizedMatrix quantized;
};

// Only kDecode never waits for the host, so that a CUDA graph can capture it.
enum class ExpertPass { kDecode, kForward, kBackward };

// Multiplies each row of x by its expert's matrix: the transposed one, except in kBackward. Expert
// e has the rows from ends[e - 1] to ends[e], which is [count] int32 and ends with all rows.
at::Tensor ExpertProduct(const at::Tensor& x, const Experts& experts, const at::Tensor& ends,
                         ExpertPass pass);

}  // namespace cohort::kernels
