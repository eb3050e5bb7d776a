#include <ATen/ops/stack.h>

#include "kernels/ops.h"

namespace cohort::kernels {

void Ops::Dequantize(const QuantizedMatrix& matrix, const at::Tensor& out) const {
  const int64_t rows = std::max<int64_t>(kQuantizedChunkValues / out.size(1), 1);
  for (int64_t begin = 0; begin < out.size(0); begin += rows) {
    const auto part = [&](const at::Tensor& all) { return all.slice(0, begin, begin + rows); };
    at::Tensor codes = part(matrix.codes);
    if (matrix.has_nibbles())
      codes = at::stack({codes.bitwise_right_shift(4), codes.bitwise_and(15)}, 2);
    const at::Tensor values = matrix.table.index_select(0, codes.flatten().to(at::kInt));
    const at::Tensor scales = part(matrix.scales).repeat_interleave(matrix.group, 1);
    part(out).copy_(values.view({-1, out.size(1)}).mul_(scales.narrow(1, 0, out.size(1))));
  }
}

}  // namespace cohort::kernels
