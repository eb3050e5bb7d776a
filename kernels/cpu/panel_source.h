#pragma once

#include "kernels/cpu/panels.h"
#include "kernels/matrix.h"

namespace cohort::kernels::cpu {

// The right side of a product, [depth, width], which gives panels of any kind of Matrix. It keeps
// what it reads alive, and several threads may use it at once.
class PanelSource {
 public:
  // The side is the matrix itself if `backward`, and otherwise the transposed one.
  PanelSource(const Matrix& matrix, bool backward, at::ScalarType type);

  int64_t width() const { return width_; }
  int64_t depth() const { return depth_; }
  // Whether the panels, or their codes, lie one after the other.
  bool is_in_order() const { return (form_ == Form::kPacked || form_ == Form::kCodes) && !turned_; }
  // Whether they need no writing, too.
  bool is_packed() const { return form_ == Form::kPacked && !turned_; }

  // Between a panel's rows. Those of a narrow side lie close, or they would crowd a few of the
  // cache's sets.
  int stride() const {
    const bool is_tensor = form_ == Form::kColumns || form_ == Form::kRows;
    return is_tensor && width_ < kPanelWidth ? RoundUp(width_, kColumnStep) : kPanelWidth;
  }

  // The panel from `column` on, for `depth` values from `first` on. Both places are multiples of
  // kPanelWidth. Unless it lies ready, it is written to `scratch`, with stride() or kPanelWidth.
  const Word* Panel(int64_t column, int64_t first, int depth, Word* scratch, int stride) const;

 private:
  enum class Form { kColumns, kRows, kPacked, kCodes };

  void ReadTensor(const at::Tensor& values, bool backward);
  // Of the transposed matrix.
  const Word* StoredPanel(int64_t row, int64_t first, int depth, Word* scratch) const;

  Form form_ = Form::kColumns;
  bool turned_ = false;  // The stored panels run the other way.
  bool is_bfloat16_;
  int64_t width_, depth_;
  at::Tensor tensor_;
  Rows rows_;
  PackedMatrix codes_;
};

PackedMatrix PackValues(const Matrix& matrix, at::ScalarType type);
// Whether each group has whole words of codes.
bool CanPack(const QuantizedMatrix& matrix);
PackedMatrix PackCodes(const QuantizedMatrix& matrix);
at::Tensor UnpackRows(const PackedMatrix& matrix, const at::Tensor& ids);

}  // namespace cohort::kernels::cpu
