// Cuts a product into tiles that stay in the caches, and shares them out among threads.

#include <ATen/Parallel.h>

#include <algorithm>
#include <optional>

#include "kernels/cpu/buffer.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/panel_source.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/tensor_rows.h"
#include "kernels/cpu/tile.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace cpu {
namespace {

// Up to so many rows, a product waits for its weights, and reads them once from end to end.
constexpr int kFewRows = 128;
// Otherwise a block of the result is this large at most, and a tile has so many of its rows.
// Panels that lie ready cost less to read again, so their blocks have half the rows.
constexpr int kBlockPanels = 4, kBlockRows = 768, kTileRows = 48;
constexpr int kSumsStride = kBlockPanels * kPanelWidth + kColumnStep;
// For few rows, a panel that has to be written first stays in the first-level cache, and otherwise
// a block's panels in the second.
constexpr int kFewPanelWords = 64, kMostPanelWords = 384;

// One of the products that add up to the result.
struct Term {
  Term(const at::Tensor& x, const Matrix& matrix, bool backward)
      : right(matrix, backward, x.scalar_type()), left(x) {
    const int64_t depth = x.size(1);
    // oneDNN compiles for each stride, so those of copies are few.
    if (x.stride(1) != 1 || (!IsFloat32(x) && depth % 2 != 0)) {
      left = x.new_empty({x.size(0), RoundUp(depth + 1, 8 * kPanelWidth) + kPanelWidth});
      left.narrow(1, 0, depth).copy_(x);
      left.select(1, depth).zero_();
    }
  }

  // Equal parts of the depth, in values.
  int Chunk(int most_words) const {
    const int64_t most = IsFloat32(left) ? most_words : 2 * most_words;
    return RoundUp(DivideUp(right.depth(), DivideUp(right.depth(), most)), kPanelWidth);
  }

  PanelSource right;
  at::Tensor left;
};

// A term's panels for one block of columns and one part of the depth.
class Strip {
 public:
  Strip(const Term& term, int64_t column, int columns, int64_t first, int depth,
        Buffer<Word>& buffer)
      : left_(RowsIn(term.left).From(0, first)),
        columns_(columns),
        words_(WordsOf(depth, left_.first.is_bfloat16)),
        stride_(term.right.stride()) {
    Word* const scratch = buffer.Get(RoundUp(columns, kPanelWidth) * words_);
    for (int done = 0; done < columns; done += kPanelWidth) {
      panels_[done / kPanelWidth] =
          term.right.Panel(column + done, first, depth, scratch + done * words_, stride_);
    }
  }

  // For the panel that begins at `column`. `sums` are the whole strip's.
  void Multiply(int64_t row, int rows, int column, Rows sums, bool adds, bool streams) const {
    cpu::Multiply({.left = left_.From(row),
                   .panel = panels_[column / kPanelWidth],
                   .panel_stride = stride_,
                   .rows = rows,
                   .columns = std::min(kPanelWidth, columns_ - column),
                   .words = words_,
                   .sums = static_cast<float*>(sums.first.data) + column,
                   .sums_stride = static_cast<int>(sums.stride),
                   .adds = adds,
                   .streams = streams});
  }

 private:
  Rows left_;
  int columns_, words_, stride_;
  const Word* panels_[kBlockPanels];
};

class Blocks {
 public:
  Blocks(const at::Tensor& x, const Matrix& matrix, const at::Tensor& out,
         const ProductOptions& options)
      : large_(x, matrix, options.backward),
        rows_(out.size(0)),
        width_(out.size(1)),
        out_(RowsIn(out)),
        ending_{options.scale, options.adds, RowOf(options.bias)} {
    if (options.low_rank.defined())
      small_.emplace(options.low_rank, options.factor, options.backward);
  }

  void Run() const {
    const int64_t panels = DivideUp(width_, kPanelWidth), threads = at::get_num_threads();
    const int64_t depth = large_.right.depth();
    // A weight takes about as long to fetch as to multiply by 16 rows.
    const auto cost = [&](int64_t rows, int64_t count) {
      return std::max<int64_t>(rows, 16) * count * kPanelWidth * depth / 32;
    };
    if (rows_ <= kFewRows && large_.right.is_in_order()) {
      const int64_t parts = std::min(panels, threads);
      return ParallelFor(parts, cost(rows_, panels / parts), [&](int64_t part) {
        for (int64_t panel = panels * part / parts; panel < panels * (part + 1) / parts; ++panel)
          Compute(0, rows_, panel, 1);
        EndTiles();
      });
    }
    // With threads, there are enough blocks for them to end at about the same time.
    const int64_t wanted = threads == 1 ? 1 : 6 * threads;
    const int64_t widest =
        rows_ <= kFewRows ? std::clamp<int64_t>(panels / wanted, 1, kBlockPanels) : kBlockPanels;
    const int64_t across = DivideUp(panels, widest), tiles = DivideUp(rows_, kTileRows);
    const int64_t down =
        std::max(DivideUp(rows_, large_.right.is_packed() ? kBlockRows / 2 : kBlockRows),
                 std::min(DivideUp(wanted, across), DivideUp(rows_, kFewRows)));
    ParallelFor(down * across, cost(rows_ / down, panels / across), [&](int64_t block) {
      const auto row = [&](int64_t i) { return std::min(tiles * i / down * kTileRows, rows_); };
      const auto panel = [&](int64_t i) { return panels * i / across; };
      const int64_t i = block / across, j = block % across;
      Compute(row(i), row(i + 1) - row(i), panel(j), panel(j + 1) - panel(j));
      EndTiles();
    });
  }

 private:
  void Compute(int64_t first_row, int rows, int64_t first_panel, int panels) const {
    thread_local Buffer<float> sums_buffer;
    thread_local Buffer<Word> large_buffer, small_buffer;
    const bool few = rows_ <= kFewRows, is_packed = large_.right.is_packed();
    const int64_t column = first_panel * kPanelWidth, depth = large_.right.depth();
    const int columns = std::min<int64_t>(panels * kPanelWidth, width_ - column);
    const int chunk = large_.Chunk(few && !is_packed ? kFewPanelWords : kMostPanelWords);
    const int stride = panels == 1 ? kPanelWidth : kSumsStride, step = few ? rows : kTileRows;
    const Rows all_sums = {sums_buffer.Get(int64_t{rows} * stride), stride};
    RowLoops::Ending ending = ending_;
    if (ending.bias) ending.bias = ending.bias + column;
    std::optional<Strip> small;
    if (small_) small.emplace(*small_, column, columns, 0, small_->right.depth(), small_buffer);
    for (int64_t first = 0; first < depth; first += chunk) {
      const bool is_last = first + chunk >= depth;
      const Strip large(large_, column, columns, first, is_last ? depth - first : chunk,
                        large_buffer);
      for (int done = 0; done < rows; done += step) {
        const int64_t row = first_row + done;
        const int count = std::min(step, rows - done);
        const Rows sums = all_sums.From(chunk >= depth ? 0 : done), out = out_.From(row, column);
        for (int own = 0; own < columns; own += kPanelWidth) {
          if (is_last && !few) FetchRows(out.From(0, own), count, kPanelWidth);
          if (first == 0 && small) small->Multiply(row, count, own, sums, false, false);
          large.Multiply(row, count, own, sums, first > 0 || small, is_packed && done == 0);
        }
        if (is_last) Loops().EndProduct(sums, count, columns, ending, out);
      }
    }
  }

  Term large_;
  std::optional<Term> small_;  // The adapter's.
  int64_t rows_, width_;
  Rows out_;
  RowLoops::Ending ending_;
};

}  // namespace
}  // namespace cpu

void CpuOps::Product(const at::Tensor& x, const Matrix& matrix, const at::Tensor& out,
                     const ProductOptions& options) const {
  if (out.numel() == 0 || x.size(1) == 0) return Ops::Product(x, matrix, out, options);
  // The gradient of an adapter's B: only the narrow side is worth copying.
  const auto* const plain = std::get_if<at::Tensor>(&matrix);
  if (plain && x.stride(1) != 1 && out.size(0) > out.size(1) && IsFloat32(out) && options.adds &&
      !options.low_rank.defined() && !options.bias.defined()) {
    const at::Tensor turned = Empty(out, {out.size(1), out.size(0)});
    cpu::Blocks(options.backward ? plain->t() : *plain, x, turned, {}).Run();
    out.add_(turned.t(), options.scale);
    return;
  }
  cpu::Blocks(x, matrix, out, options).Run();
}

void CpuOps::AddQuantizedProduct(const at::Tensor& x, const QuantizedMatrix& matrix,
                                 const at::Tensor& sum) const {
  Product(x, matrix, sum, {.adds = true});
}

}  // namespace cohort::kernels
