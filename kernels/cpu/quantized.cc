#include <algorithm>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/parallel.h"
#include "kernels/pointers.h"

namespace cohort::kernels {

void CpuOps::Dequantize(const QuantizedMatrix& matrix, const at::Tensor& out) const {
  if (!IsFloat32(out) || matrix.group % 2 != 0) return Ops::Dequantize(matrix, out);
  const bool has_nibbles = matrix.has_nibbles();
  const int64_t columns = out.size(1), groups = matrix.scales.size(1), bytes = matrix.codes.size(1);
  const float *const table = Data(matrix.table), *const scales = Data(matrix.scales);
  const uint8_t* const all_codes = Data<uint8_t>(matrix.codes);
  float* const all_values = Data(out);
  cpu::ParallelFor(out.size(0), columns, [&](int64_t row) {
    const uint8_t* const codes = all_codes + row * bytes;
    float* const values = all_values + row * out.stride(0);
    for (int64_t group = 0; group < groups; ++group) {
      const float scale = scales[row * groups + group];
      const int64_t begin = group * matrix.group, end = std::min(begin + matrix.group, columns);
      if (!has_nibbles) {
        for (int64_t i = begin; i < end; ++i) values[i] = table[codes[i]] * scale;
        continue;
      }
      for (int64_t i = begin / 2; i < end / 2; ++i) {
        const uint8_t pair = codes[i];
        values[2 * i] = table[pair >> 4] * scale;
        values[2 * i + 1] = table[pair & 15] * scale;
      }
    }
  });
}

}  // namespace cohort::kernels
