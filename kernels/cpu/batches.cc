#include "kernels/cpu/batches.h"

#include <ATen/record_function.h>

#include <algorithm>

#include "kernels/cpu/buffer.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/tensor_rows.h"
#include "kernels/cpu/tile.h"

namespace cohort::kernels::cpu {

void MultiplyBatches(const at::Tensor& a, const at::Tensor& b, float scale, bool adds,
                     const at::Tensor& out) {
  RECORD_USER_SCOPE("MultiplyBatches");
  const int rows = a.size(1), depth = a.size(2), width = b.size(2);
  TORCH_CHECK(b.size(1) == depth && b.size(0) == a.size(0) &&
                  out.sizes() == at::IntArrayRef({a.size(0), rows, width}) && out.stride(2) == 1,
              "MultiplyBatches: the sizes differ");
  for (const at::Tensor* x : {&a, &b, &out}) {
    TORCH_CHECK(x->scalar_type() == at::kFloat && (x->stride(1) == 1 || x->stride(2) == 1),
                "MultiplyBatches takes float32 with contiguous rows or columns");
  }
  ParallelFor(a.size(0), int64_t{rows} * depth * width / kColumnStep, [&](int64_t i) {
    thread_local Buffer<Word> left_buffer, panel_buffer;
    thread_local Buffer<float> sums_buffer;
    const auto lines = [&](const at::Tensor& x) {
      return Rows{RowsIn(x)[i], x.stride(x.stride(2) == 1 ? 1 : 2)};
    };
    Rows left = lines(a);
    if (a.stride(2) != 1) {
      const int stride = RoundUp(depth, kColumnStep);
      Word* const turned = left_buffer.Get(int64_t{rows} * stride);
      PanelFromColumns(left, depth, rows, turned, stride);
      left = {{turned, /*is_bfloat16=*/false}, stride};
    }
    Word* const panel = panel_buffer.Get(int64_t{depth} * kPanelWidth);
    float* const sums = sums_buffer.Get(int64_t{rows} * kPanelWidth);
    for (int column = 0; column < width; column += kPanelWidth) {
      const int columns = std::min(kPanelWidth, width - column);
      b.stride(2) == 1 ? PanelFromRows(lines(b).From(0, column), depth, columns, panel)
                       : PanelFromColumns(lines(b).From(column), columns, depth, panel);
      Multiply({.left = left,
                .panel = panel,
                .rows = rows,
                .columns = columns,
                .words = depth,
                .sums = sums,
                .sums_stride = kPanelWidth});
      Loops().EndProduct({sums, kPanelWidth}, rows, columns, {scale, adds},
                         lines(out).From(0, column));
    }
    EndTiles();
  });
}

}  // namespace cohort::kernels::cpu
