#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/cpu/values.h"

namespace cohort::kernels::cpu {

// Null for an undefined tensor.
inline Row RowOf(const at::Tensor& tensor) {
  return tensor.defined() ? Row(tensor.data_ptr(), tensor.scalar_type() == at::kBFloat16) : Row();
}

// A row is all of tensor[i], and is contiguous.
inline Rows RowsIn(const at::Tensor& tensor) {
  return {RowOf(tensor), tensor.defined() ? tensor.stride(0) : 0};
}

}  // namespace cohort::kernels::cpu
