#include "kernels/experts.h"

namespace cohort::kernels {

Matrix Experts::Of(int64_t expert) const {
  if (!packed.empty()) return packed[expert];
  const int64_t begin = expert * outputs(), end = begin + outputs();
  return is_quantized() ? Matrix(quantized.Rows(begin, end)) : Matrix(values.slice(0, begin, end));
}

Experts Pack(const Experts& experts) {
  Experts result = {.count = experts.count};
  for (int expert = 0; expert < experts.count; ++expert) {
    if (!std::holds_alternative<PackedMatrix>(result.packed.emplace_back(Pack(experts.Of(expert)))))
      return experts;
  }
  return result;
}

}  // namespace cohort::kernels
