#include <ATen/ops/zeros.h>

#include "kernels/cuda/calls.h"
#include "kernels/ops.h"

namespace cohort::kernels {

at::Tensor FactorAddresses(std::span<const LowRankFactors> factors) {
  at::Tensor table =
      at::zeros({std::ssize(factors), sizeof(cuda::FactorAddress) / sizeof(int64_t)}, at::kLong);
  auto* entry = static_cast<cuda::FactorAddress*>(table.data_ptr());
  for (const auto& [a, b] : factors) {
    if (a.defined()) {
      const auto is_wide = [&](int64_t values) { return values * a.element_size() % 16 == 0; };
      TORCH_CHECK(!is_wide(a.size(1)) || (is_wide(a.stride(0)) && cuda::AreAligned(a.data_ptr())),
                  "the rows of an adapter's A are not aligned");
      *entry = {a.data_ptr(), b.data_ptr(), a.stride(0), b.stride(0), a.size(0)};
    }
    ++entry;
  }
  return table;
}

at::Tensor Ops::LowRankByRow(const at::Tensor& x, const FactorTable& table,
                             const at::Tensor& adapters, int64_t outputs) const {
  const at::Tensor on_host = adapters.cpu();
  const int* const of_row = on_host.const_data_ptr<int>();
  at::Tensor out = x.new_empty({x.size(0), outputs});
  for (int64_t begin = 0, end = 0; begin < x.size(0); begin = end) {
    while (end < x.size(0) && of_row[end] == of_row[begin]) ++end;
    at::Tensor part = out.slice(0, begin, end);
    if (of_row[begin] < 0 || !table.factors[of_row[begin]].a.defined()) {
      part.zero_();
    } else {
      const auto& [a, b] = table.factors[of_row[begin]];
      const at::Tensor low_rank = x.new_empty({end - begin, a.size(0)});
      Product(x.slice(0, begin, end), a, low_rank, {});
      Product(low_rank, b, part, {});
    }
  }
  return out;
}

}  // namespace cohort::kernels
