#pragma once

#include <ATen/core/Tensor.h>

#include <variant>

#include "kernels/quantized.h"

namespace cohort::kernels {

// A matrix in the order in which a CPU's products read it: the panels of kernels/cpu/panels.h.
struct PackedMatrix {
  bool is_quantized() const { return scales.defined(); }

  at::Tensor panels;  // [panels, words, a panel's rows, a word's values or bytes of codes]
  int64_t rows = 0, columns = 0;
  // As in QuantizedMatrix, but the scales are [panels, groups, a panel's rows].
  at::Tensor scales, table;
  int group = 0;
  bool is_e4m3 = false;
};

// Frozen weights of [outputs, inputs]. A tensor may have any strides.
using Matrix = std::variant<at::Tensor, QuantizedMatrix, PackedMatrix>;

// A copy in panels where the CPU's kernels will multiply by it, and otherwise `matrix`.
Matrix Pack(const Matrix& matrix);

int64_t RowsOf(const Matrix& matrix);
int64_t ColumnsOf(const Matrix& matrix);
// The tensor itself, or else new memory. Codes are dequantised to `type`.
at::Tensor ValuesOf(const Matrix& matrix, at::ScalarType type);
// The rows `ids` (int64) of a matrix that is not quantised.
at::Tensor SelectRows(const Matrix& matrix, const at::Tensor& ids);

}  // namespace cohort::kernels
