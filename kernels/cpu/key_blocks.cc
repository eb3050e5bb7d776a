#include "kernels/cpu/key_blocks.h"

#include <algorithm>

#include "kernels/cpu/tile.h"

namespace cohort::kernels::cpu {
namespace {

// The keys that any of the tokens [begin, end) sees lie within these.
std::pair<int, int> SeenByAny(const HeadShape& shape, const KeyBlock& block,
                              std::span<const int> positions, int begin, int end) {
  const auto [lowest, highest] = std::ranges::minmax(positions.subspan(begin, end - begin));
  return {Seen(shape, block, lowest).begin, Seen(shape, block, highest).end};
}

}  // namespace

Seen::Seen(const HeadShape& shape, const KeyBlock& block, int position) {
  const int next = position + 1 - block.position, window = shape.options.window;
  begin = window > 0 ? std::clamp(next - window, 0, block.count) : 0;
  end = std::clamp(next, 0, block.count);
}

void Seen::ClearAround(Row weights, int keys) const {
  if (begin > 0) Clear(weights, begin);
  if (const int whole = RoundUp(keys, 2); end < whole) Clear(weights + end, whole - end);
}

void ForEachBlock(const HeadShape& shape, const KeyRun& run, std::span<const int> positions,
                  absl::FunctionRef<void(const KeyBlock&)> visit) {
  const auto [begin, end] =
      SeenByAny(shape, {0, run.length, run.position}, positions, run.begin, run.end);
  for (int first = begin - begin % kBlockKeys; first < end; first += kBlockKeys)
    visit({first, std::min(kBlockKeys, end - first), run.position + first});
}

void ForEachTile(const HeadShape& shape, const KeyRun& run, const KeyBlock& block,
                 std::span<const int> positions, absl::FunctionRef<void(const QueryTile&)> visit) {
  for (int begin = run.begin; begin < run.end; begin += shape.tile_tokens()) {
    const int end = std::min(begin + shape.tile_tokens(), run.end);
    const auto [first, keys] = SeenByAny(shape, block, positions, begin, end);
    if (first < keys) visit({begin, end, std::min<int>(RoundUp(keys, 2 * kTileStep), block.count)});
  }
}

void Panels::Reset(const HeadShape& shape, Along along, int most_rows) {
  along_ = along;
  dim_ = shape.dim;
  is_bfloat16_ = shape.is_bfloat16;
  words_ = WordsOf(along == kDim ? dim_ : most_rows, is_bfloat16_);
  data_ = buffer_.Get(RoundUp(along == kDim ? most_rows : dim_, kPanelWidth) * words_);
}

void Panels::Put(Rows rows, int first, int count) {
  if (along_ == kDim) {
    const int column = first % kPanelWidth;
    return PanelFromColumns(rows, count, dim_, data_ + (first - column) * words_ + column);
  }
  for (int column = 0; column < dim_; column += kPanelWidth) {
    PanelFromRows(rows.From(0, column), count, std::min(kPanelWidth, dim_ - column),
                  data_ + column * words_ + WordsOf(first, is_bfloat16_) * kPanelWidth);
  }
}

void Panels::Put(const KeyRun& run, const KeyBlock& block, Rows KeyRows::* part) {
  for (int done = 0; done < block.count; done += kPageTokens)
    Put(run.at(block.first + done).*part, done, std::min(kPageTokens, block.count - done));
}

void Panels::Multiply(Rows left, int left_rows, int count, float* sums, int sums_stride) const {
  const int columns = along_ == kDim ? count : dim_;
  for (int column = 0; column < columns; column += kPanelWidth) {
    cpu::Multiply(
        {.left = left,
         .panel = data_ + column * words_,
         .rows = left_rows,
         .columns = std::min(kPanelWidth, columns - column),
         .words = along_ == kDim ? words_ : static_cast<int>(WordsOf(count, is_bfloat16_)),
         .sums = sums + column,
         .sums_stride = sums_stride,
         .adds = along_ == kRows});
  }
}

}  // namespace cohort::kernels::cpu
