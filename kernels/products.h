#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/matrix.h"

// Matrix products. All add in float32. A CUDA graph can capture them.
namespace cohort::kernels {

// What goes into a product's result besides x and the matrix. An undefined tensor means "none".
struct ProductOptions {
  // x @ matrix, as for the gradient of a layer's input. Otherwise x @ matrix'.
  bool backward = false;
  bool adds = false;  // What `out` holds is added before the result is rounded.
  // So is the product of low_rank: [rows, ranks] and `factor`, which is turned as the matrix is.
  at::Tensor low_rank, factor;
  at::Tensor bias;  // [outputs]
  float scale = 1;  // Only for a float32 `out` to which nothing else is added but itself.
};

// x has any strides. `out` has contiguous rows, and the type of x or else float32.
void Product(const at::Tensor& x, const Matrix& matrix, const at::Tensor& out,
             const ProductOptions& options = {});

// x @ matrix', in the type of x. Autograd can go through it.
at::Tensor Project(const at::Tensor& x, const at::Tensor& matrix);
// a @ b, in their type.
at::Tensor Matmul(const at::Tensor& a, const at::Tensor& b);
// x @ matrix', with a float32 result that is never rounded to their type.
at::Tensor ProjectFloat(const at::Tensor& x, const Matrix& matrix);
// The same for a @ b.
at::Tensor MatmulFloat(const at::Tensor& a, const at::Tensor& b);
// Adds scale * a @ b to the float32 matrix `sum`, within the product.
void AddMatmulFloat(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b,
                    double scale = 1);

}  // namespace cohort::kernels
