#include "kernels/matrix.h"

#include "kernels/backend.h"
#include "kernels/cpu/panel_source.h"

namespace cohort::kernels {

Matrix Pack(const Matrix& matrix) {
  if (GetBackend() != Backend::kFused) return matrix;
  if (const auto* const plain = std::get_if<at::Tensor>(&matrix); plain && plain->is_cpu())
    return cpu::PackValues(matrix, plain->scalar_type());
  const auto* const codes = std::get_if<QuantizedMatrix>(&matrix);
  return codes && codes->codes.is_cpu() && cpu::CanPack(*codes) ? cpu::PackCodes(*codes) : matrix;
}

int64_t RowsOf(const Matrix& matrix) {
  if (const auto* const packed = std::get_if<PackedMatrix>(&matrix)) return packed->rows;
  if (const auto* const codes = std::get_if<QuantizedMatrix>(&matrix)) return codes->rows();
  return std::get<at::Tensor>(matrix).size(0);
}

int64_t ColumnsOf(const Matrix& matrix) {
  if (const auto* const packed = std::get_if<PackedMatrix>(&matrix)) return packed->columns;
  if (const auto* const codes = std::get_if<QuantizedMatrix>(&matrix)) return codes->columns();
  return std::get<at::Tensor>(matrix).size(1);
}

at::Tensor ValuesOf(const Matrix& matrix, at::ScalarType type) {
  if (const auto* const plain = std::get_if<at::Tensor>(&matrix)) return *plain;
  if (const auto* const packed = std::get_if<PackedMatrix>(&matrix)) {
    if (packed->is_quantized()) return ValuesOf(cpu::PackValues(matrix, type), type);
    const at::Tensor padded = packed->panels.transpose(1, 2).flatten(2).flatten(0, 1);
    return padded.narrow(0, 0, packed->rows).narrow(1, 0, packed->columns).contiguous();
  }
  const auto& codes = std::get<QuantizedMatrix>(matrix);
  at::Tensor values = codes.scales.new_empty({codes.rows(), codes.columns()}, type);
  Dequantize(codes, values);
  return values;
}

at::Tensor SelectRows(const Matrix& matrix, const at::Tensor& ids) {
  const auto* const packed = std::get_if<PackedMatrix>(&matrix);
  return packed ? cpu::UnpackRows(*packed, ids) : std::get<at::Tensor>(matrix).index_select(0, ids);
}

}  // namespace cohort::kernels
