#pragma once

#include <ATen/core/Tensor.h>

namespace cohort::kernels {

// A tensor's elements, or null for an undefined tensor.
template <typename T = float>
T* Data(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}

inline int Size(const at::Tensor& tensor, int dim) { return static_cast<int>(tensor.size(dim)); }

// Between the rows of a matrix. 0 for an undefined one.
inline int Stride(const at::Tensor& matrix) {
  return matrix.defined() ? static_cast<int>(matrix.stride(0)) : 0;
}

inline bool IsFloat32(const at::Tensor& tensor) { return tensor.scalar_type() == at::kFloat; }

inline at::Tensor EmptyLike(const at::Tensor& tensor) { return tensor.new_empty(tensor.sizes()); }

}  // namespace cohort::kernels
