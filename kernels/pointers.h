#pragma once

#include <ATen/EmptyTensor.h>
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

// With the type and the device of `like`. A CPU's decode step is short enough for ATen's dispatch
// to count.
inline at::Tensor Empty(const at::Tensor& like, at::IntArrayRef sizes) {
  if (like.is_cpu()) return at::detail::empty_cpu(sizes, like.scalar_type());
  return like.new_empty(sizes);
}

inline at::Tensor EmptyLike(const at::Tensor& tensor) { return Empty(tensor, tensor.sizes()); }

}  // namespace cohort::kernels
