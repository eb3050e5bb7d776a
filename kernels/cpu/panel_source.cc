#include "kernels/cpu/panel_source.h"

#include <ATen/ops/empty.h>
#include <c10/util/Float8_e4m3fn.h>

#include <algorithm>
#include <cmath>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/tensor_rows.h"
#include "kernels/pointers.h"

namespace cohort::kernels::cpu {
namespace {

bool IsE4m3(const float* table) {
  for (int code = 0; code < 256; ++code) {
    const float value = c10::Float8_e4m3fn(code, c10::Float8_e4m3fn::from_bits());
    if (std::isnan(value) ? !std::isnan(table[code]) : table[code] != value) return false;
  }
  return true;
}

at::Tensor NewPanels(int64_t rows, int64_t words, at::ScalarType type) {
  const int64_t per_word = sizeof(Word) / c10::elementSize(type);
  const at::Tensor panels =
      at::empty({DivideUp(rows, kPanelWidth), words, kPanelWidth, per_word}, type);
  if (rows % kPanelWidth != 0) panels[-1].zero_();
  return panels;
}

// Of a contiguous matrix whose rows are whole words.
at::Tensor WordsInPanels(const at::Tensor& matrix) {
  const int64_t rows = matrix.size(0), bytes = matrix.size(1) * matrix.element_size();
  const int64_t words = bytes / sizeof(Word);
  at::Tensor panels = NewPanels(rows, words, matrix.scalar_type());
  ParallelFor(panels.size(0), words * kPanelWidth, [&](int64_t panel) {
    const int64_t row = panel * kPanelWidth;
    TransposeWords(Data<char>(matrix) + row * bytes, bytes,
                   std::min<int64_t>(kPanelWidth, rows - row), bytes,
                   Data<Word>(panels) + row * words);
  });
  return panels;
}

}  // namespace

PanelSource::PanelSource(const Matrix& matrix, bool backward, at::ScalarType type)
    : is_bfloat16_(type == at::kBFloat16), width_(RowsOf(matrix)), depth_(ColumnsOf(matrix)) {
  if (backward) std::swap(width_, depth_);
  const auto* const codes = std::get_if<QuantizedMatrix>(&matrix);
  const auto* const packed = std::get_if<PackedMatrix>(&matrix);
  if (packed && !packed->is_quantized()) {
    form_ = Form::kPacked;
    tensor_ = packed->panels;
    rows_ = RowsIn(tensor_);
  } else if (packed || (codes && CanPack(*codes))) {
    form_ = Form::kCodes;
    codes_ = packed ? *packed : PackCodes(*codes);
  } else {
    ReadTensor(ValuesOf(matrix, type), backward);
    return;
  }
  turned_ = backward;
}

void PanelSource::ReadTensor(const at::Tensor& values, bool backward) {
  tensor_ = values.stride(0) == 1 || values.stride(1) == 1 ? values : values.contiguous();
  const bool is_row_major = tensor_.stride(1) == 1;
  form_ = is_row_major == backward ? Form::kRows : Form::kColumns;
  rows_ = {RowOf(tensor_), tensor_.stride(is_row_major ? 0 : 1)};
}

const Word* PanelSource::StoredPanel(int64_t row, int64_t first, int depth, Word* scratch) const {
  if (form_ == Form::kPacked)
    return static_cast<const Word*>((rows_[row / kPanelWidth] + first * kPanelWidth).data);
  const bool has_nibbles = codes_.table.size(0) == 16;
  const int64_t word = first / (has_nibbles ? 8 : 4), group = first / codes_.group;
  PanelFromCodes(
      {.format = has_nibbles      ? PanelCodes::kNibbles
                 : codes_.is_e4m3 ? PanelCodes::kE4m3
                                  : PanelCodes::kBytes,
       .table = Data(codes_.table),
       .codes = Data<Word>(codes_.panels) + row * codes_.panels.size(1) + word * kPanelWidth,
       .scales = Data(codes_.scales) + row * codes_.scales.size(1) + group * kPanelWidth,
       .group = codes_.group,
       .first = static_cast<int>(first % codes_.group),
       .depth = depth},
      is_bfloat16_, scratch);
  return scratch;
}

const Word* PanelSource::Panel(int64_t column, int64_t first, int depth, Word* scratch,
                               int stride) const {
  const int columns = std::min<int64_t>(kPanelWidth, width_ - column);
  if (form_ == Form::kColumns) {
    PanelFromColumns(rows_.From(column, first), columns, depth, scratch, stride);
  } else if (form_ == Form::kRows) {
    PanelFromRows(rows_.From(first, column), depth, columns, scratch, stride);
  } else if (!turned_) {
    return StoredPanel(column, first, depth, scratch);
  } else {
    // A square at a time. Transposed, a stored panel's words are the matrix's rows.
    alignas(kLineBytes) Word square[kPanelWidth * kPanelWidth], plain[kPanelWidth * kPanelWidth];
    for (int done = 0; done < depth; done += kPanelWidth) {
      const int rows = std::min(kPanelWidth, depth - done);
      Word* const to = scratch + WordsOf(done, is_bfloat16_) * kPanelWidth;
      TransposeWords(StoredPanel(first + done, column, columns, square), kPanelWidth * sizeof(Word),
                     WordsOf(columns, is_bfloat16_), rows * sizeof(Word),
                     is_bfloat16_ ? plain : to);
      if (is_bfloat16_) PanelFromRows({{plain, true}, 2 * kPanelWidth}, rows, columns, to);
    }
  }
  return scratch;
}

PackedMatrix PackValues(const Matrix& matrix, at::ScalarType type) {
  const PanelSource source(matrix, /*backward=*/false, type);
  const at::Tensor panels =
      NewPanels(source.width(), WordsOf(source.depth(), type == at::kBFloat16), type);
  const Rows to = RowsIn(panels);
  ParallelFor(panels.size(0), to.stride, [&](int64_t panel) {
    source.Panel(panel * kPanelWidth, 0, source.depth(), static_cast<Word*>(to[panel].data),
                 kPanelWidth);
  });
  return {panels, source.width(), source.depth()};
}

bool CanPack(const QuantizedMatrix& matrix) {
  const int per_word = matrix.has_nibbles() ? 8 : 4;
  return matrix.columns() % per_word == 0 && matrix.group % per_word == 0;
}

PackedMatrix PackCodes(const QuantizedMatrix& matrix) {
  return {WordsInPanels(matrix.codes.contiguous()),
          matrix.rows(),
          matrix.columns(),
          WordsInPanels(matrix.scales.contiguous()).squeeze(3),
          matrix.table,
          matrix.group,
          !matrix.has_nibbles() && IsE4m3(Data(matrix.table))};
}

at::Tensor UnpackRows(const PackedMatrix& matrix, const at::Tensor& ids) {
  const int64_t words = matrix.panels.size(1), count = ids.size(0);
  const at::Tensor out = Empty(matrix.panels, {count, words * matrix.panels.size(3)});
  const auto rows = ids.accessor<int64_t, 1>();
  ParallelFor(count, words * kColumnStep, [&](int64_t i) {
    const int64_t row = rows[i];
    TORCH_CHECK(row >= 0 && row < matrix.rows, "Row ", row, " is outside the matrix");
    const Word* const from =
        Data<Word>(matrix.panels) + row / kPanelWidth * words * kPanelWidth + row % kPanelWidth;
    Word* const to = Data<Word>(out) + i * words;
    for (int64_t word = 0; word < words; ++word) to[word] = from[word * kPanelWidth];
  });
  return out.size(1) == matrix.columns ? out : out.narrow(1, 0, matrix.columns).contiguous();
}

}  // namespace cohort::kernels::cpu
