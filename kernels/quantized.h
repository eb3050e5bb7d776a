#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace cohort::kernels {

// A matrix whose value at [row, column] is table[code] * scales[row, column / group], in float32.
// Every supported format of weights comes to this.
struct QuantizedMatrix {
  int64_t rows() const { return codes.size(0); }
  int64_t columns() const { return codes.size(1) * (has_nibbles() ? 2 : 1); }
  bool has_nibbles() const { return table.size(0) == 16; }
  QuantizedMatrix To(at::Device device) const {
    return {codes.to(device), scales.to(device), table.to(device), group};
  }
  QuantizedMatrix Rows(int64_t begin, int64_t end) const {
    return {codes.slice(0, begin, end), scales.slice(0, begin, end), table, group};
  }

  at::Tensor codes;   // uint8: a code in each byte, or two with the first in the high nibble.
  at::Tensor scales;  // [rows, columns / group rounded up] float32.
  at::Tensor table;   // [256] or [16] float32.
  int group = 0;
};

// Writes the values to out: [rows, columns], float32 or bfloat16. A CUDA graph can capture it.
void Dequantize(const QuantizedMatrix& matrix, const at::Tensor& out);

// Adds x @ matrix' to `sum` before rounding, with the values that Dequantize gives. It is for few
// rows, which may lie apart: the matrix is never written out whole. A CUDA graph can capture it.
void AddQuantizedProduct(const at::Tensor& x, const QuantizedMatrix& matrix, const at::Tensor& sum);

}  // namespace cohort::kernels
