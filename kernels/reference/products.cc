// Products by ATen, which is also how a GPU reaches cuBLAS.

#include <ATen/ops/addmm.h>

#include "kernels/ops.h"

namespace cohort::kernels {

void Ops::Product(const at::Tensor& x, const Matrix& matrix, const at::Tensor& out,
                  const ProductOptions& options) const {
  const auto turned = [&](const at::Tensor& m) { return options.backward ? m : m.t(); };
  at::Tensor values;
  if (const auto* const codes = std::get_if<QuantizedMatrix>(&matrix)) {
    Dequantize(*codes, values = x.new_empty({codes->rows(), codes->columns()}));
  } else {
    values = ValuesOf(matrix, x.scalar_type());
  }
  values = turned(values);
  at::Tensor sum = out;
  bool adds = options.adds;
  if (options.low_rank.defined()) {
    // The small term goes first, so that the large product adds it in float32 before rounding.
    // Added to a rounded bfloat16 output, or to the bias, a small update would vanish.
    sum.addmm_(options.low_rank, turned(options.factor), /*beta=*/adds ? 1 : 0);
    adds = true;
  }
  const int beta = adds ? 1 : 0;
  if (out.scalar_type() == x.scalar_type()) {
    if (!adds && options.bias.defined()) {
      at::addmm_out(sum, options.bias, x, values);
      return;
    }
    sum.addmm_(x, values, beta, options.scale);
  } else if (x.is_cuda()) {
    at::addmm_out(sum, sum, x, values, at::kFloat, beta, options.scale);
  } else {
    sum.addmm_(x.to(at::kFloat), values.to(at::kFloat), beta, options.scale);
  }
  if (options.bias.defined()) sum.add_(options.bias);
}

}  // namespace cohort::kernels
