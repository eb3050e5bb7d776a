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

void Ops::AddQuantizedProduct(const at::Tensor& x, const QuantizedMatrix& matrix,
                              const at::Tensor& sum) const {
  const int64_t rows = std::max<int64_t>(kQuantizedChunkValues / x.size(1), 1);
  for (int64_t begin = 0; begin < matrix.rows(); begin += rows) {
    const QuantizedMatrix part = matrix.Rows(begin, begin + rows);
    const at::Tensor values = x.new_empty({part.rows(), part.columns()});
    Dequantize(part, values);
    sum.slice(1, begin, begin + rows).addmm_(x, values.t());
  }
}

at::Tensor Ops::ExpertProduct(const at::Tensor& x, const Experts& experts, const at::Tensor& ends,
                              ExpertPass pass, const at::Tensor& rows) const {
  if (rows.defined()) return Ops::ExpertProduct(x.index_select(0, rows), experts, ends, pass);
  const bool backward = pass == ExpertPass::kBackward;
  const int64_t outputs = experts.outputs();
  const at::Tensor on_host = ends.cpu();
  at::Tensor out = x.new_empty({x.size(0), backward ? experts.inputs() : outputs});
  int64_t begin = 0;
  for (int64_t expert = 0; expert < experts.count; ++expert) {
    const int64_t end =
        expert + 1 < experts.count ? on_host.const_data_ptr<int>()[expert] : x.size(0);
    if (end == begin) continue;
    Product(x.slice(0, begin, end), experts.Of(expert), out.slice(0, begin, end),
            {.backward = backward});
    begin = end;
  }
  return out;
}

}  // namespace cohort::kernels
