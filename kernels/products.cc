#include "kernels/products.h"

#include "kernels/pointers.h"

namespace cohort::kernels {

at::Tensor Project(const at::Tensor& x, const at::Tensor& matrix) {
  if (x.requires_grad()) return x.mm(matrix.t());
  at::Tensor out = Empty(x, {x.size(0), matrix.size(0)});
  Product(x, matrix, out);
  return out;
}

at::Tensor Matmul(const at::Tensor& a, const at::Tensor& b) {
  at::Tensor out = Empty(a, {a.size(0), b.size(1)});
  Product(a, b, out, {.backward = true});
  return out;
}

at::Tensor ProjectFloat(const at::Tensor& x, const Matrix& matrix) {
  at::Tensor out = x.new_empty({x.size(0), RowsOf(matrix)}, at::kFloat);
  Product(x, matrix, out);
  return out;
}

at::Tensor MatmulFloat(const at::Tensor& a, const at::Tensor& b) { return ProjectFloat(a, b.t()); }

void AddMatmulFloat(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b, double scale) {
  Product(a, b, sum, {.backward = true, .adds = true, .scale = static_cast<float>(scale)});
}

}  // namespace cohort::kernels
