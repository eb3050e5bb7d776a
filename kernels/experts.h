#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "kernels/matrix.h"

namespace cohort::kernels {

// A matrix of [outputs, inputs] for each expert, one below the other.
struct Experts {
  bool is_quantized() const { return quantized.codes.defined(); }
  int64_t outputs() const { return packed.empty() ? RowsOf(All()) / count : RowsOf(packed[0]); }
  int64_t inputs() const { return ColumnsOf(packed.empty() ? All() : packed[0]); }
  Matrix All() const { return is_quantized() ? Matrix(quantized) : Matrix(values); }
  Matrix Of(int64_t expert) const;

  int count = 0;
  // Only one of these holds them.
  at::Tensor values;  // In the activations' type.
  QuantizedMatrix quantized;
  std::vector<Matrix> packed;  // By expert.
};

// As for a Matrix.
Experts Pack(const Experts& experts);

// Only kDecode never waits for the host, so that a CUDA graph can capture it.
enum class ExpertPass { kDecode, kForward, kBackward };

// Multiplies each row of x by its expert's matrix: the transposed one, except in kBackward. Expert
// e has the rows from ends[e - 1] to ends[e], which is [count] int32 and ends with all rows.
// With `rows`, which is int64, they are those rows of x.
at::Tensor ExpertProduct(const at::Tensor& x, const Experts& experts, const at::Tensor& ends,
                         ExpertPass pass, const at::Tensor& rows = {});

}  // namespace cohort::kernels
