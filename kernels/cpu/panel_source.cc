#include "kernels/cpu/panel_source.h"

#include <c10/util/Float8_e4m3fn.h>

#include <algorithm>
#include <cmath>

#include "kernels/cpu/buffer.h"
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

int CodesPerWord(const QuantizedMatrix& matrix) { return matrix.has_nibbles() ? 8 : 4; }

}  // namespace

PanelSource::PanelSource(const Matrix& matrix, bool backward, at::ScalarType type)
    : is_bfloat16_(type == at::kBFloat16), width_(RowsOf(matrix)), depth_(ColumnsOf(matrix)) {
  if (backward) std::swap(width_, depth_);
  const auto* const codes = std::get_if<QuantizedMatrix>(&matrix);
  if (const auto* const packed = std::get_if<PackedMatrix>(&matrix)) {
    form_ = Form::kPacked;
    turned_ = backward;
    tensor_ = packed->panels;
    rows_ = RowsIn(tensor_);
  } else if (codes &&
             std::gcd<int64_t>(codes->columns(), codes->group) % CodesPerWord(*codes) == 0) {
    form_ = Form::kCodes;
    turned_ = backward;
    codes_ = *codes;
    if (!codes->has_nibbles())
      format_ = IsE4m3(Data(codes->table)) ? PanelCodes::kE4m3 : PanelCodes::kBytes;
  } else {
    ReadTensor(ValuesOf(matrix, type), backward);
  }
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
  const int rows = std::min<int64_t>(kPanelWidth, codes_.rows() - row);
  const int per_byte = codes_.has_nibbles() ? 2 : 1;
  const int64_t bytes = codes_.codes.size(1), groups = codes_.scales.size(1);
  const int64_t group = first / codes_.group;
  const int used_groups = DivideUp(first + depth, codes_.group) - group;
  const int words = depth / CodesPerWord(codes_);
  thread_local Buffer<Word> buffer;
  Word* const codes = buffer.Get(int64_t{words + used_groups} * kPanelWidth);
  Word* const scales = codes + words * kPanelWidth;
  TransposeWords(Data<char>(codes_.codes) + row * bytes + first / per_byte, bytes, rows,
                 depth / per_byte, codes);
  TransposeWords(Data(codes_.scales) + row * groups + group, groups * sizeof(float), rows,
                 used_groups * sizeof(float), scales);
  PanelFromCodes({format_, Data(codes_.table), codes, reinterpret_cast<const float*>(scales),
                  codes_.group, static_cast<int>(first % codes_.group), depth},
                 is_bfloat16_, scratch);
  return scratch;
}

const Word* PanelSource::Panel(int64_t column, int64_t first, int depth, Word* scratch) const {
  const int columns = std::min<int64_t>(kPanelWidth, width_ - column);
  if (form_ == Form::kColumns) {
    PanelFromColumns(rows_.From(column, first), columns, depth, scratch);
  } else if (form_ == Form::kRows) {
    PanelFromRows(rows_.From(first, column), depth, columns, scratch);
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

PackedMatrix PackPanels(const at::Tensor& values) {
  const PanelSource source(values, /*backward=*/false, values.scalar_type());
  const int64_t per_word = sizeof(Word) / values.element_size();
  const at::Tensor panels =
      values.new_empty({DivideUp(source.width(), kPanelWidth), DivideUp(source.depth(), per_word),
                        kPanelWidth, per_word});
  if (source.width() % kPanelWidth != 0) panels[-1].zero_();
  const Rows to = RowsIn(panels);
  ParallelFor(panels.size(0), to.stride, [&](int64_t panel) {
    source.Panel(panel * kPanelWidth, 0, source.depth(), static_cast<Word*>(to[panel].data));
  });
  return {panels, source.width(), source.depth()};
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
