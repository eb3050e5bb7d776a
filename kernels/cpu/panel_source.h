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
  // Whether the panels lie ready, one after the other.
  bool is_packed() const { return form_ == Form::kPacked && !turned_; }

  // The panel from `column` on, for `depth` values from `first` on. Both places are multiples of
  // kPanelWidth. Unless it lies ready, it is written to `scratch`.
  const Word* Panel(int64_t column, int64_t first, int depth, Word* scratch) const;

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
  QuantizedMatrix codes_;
  PanelCodes::Format format_ = PanelCodes::kNibbles;
};

// The most words of a panel that may be asked for at once.
inline constexpr int kMostPanelWords = 384;

PackedMatrix PackPanels(const at::Tensor& values);
at::Tensor UnpackRows(const PackedMatrix& matrix, const at::Tensor& ids);

}  // namespace cohort::kernels::cpu
