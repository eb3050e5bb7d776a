#pragma once

#include <ATen/core/Tensor.h>

namespace cohort::kernels::cpu {

// out[i] = scale * a[i] @ b[i], plus what it holds if `adds`, for small float32 matrices. The rows
// of `out` are contiguous, and those or the columns of the others.
void MultiplyBatches(const at::Tensor& a, const at::Tensor& b, float scale, bool adds,
                     const at::Tensor& out);

}  // namespace cohort::kernels::cpu
