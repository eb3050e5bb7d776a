#include "kernels/cpu/queries.h"

#include <algorithm>

#include "kernels/cpu/rows.h"
#include "kernels/cpu/tile.h"

namespace cohort::kernels::cpu {

Queries& Queries::Begin(const HeadShape& shape, int tokens) {
  thread_local Queries own;
  const int64_t rows = int64_t{tokens} * shape.sharing;
  own.shape_ = shape;
  own.positions_.clear();
  own.running_.assign(rows, {});
  own.queries_ = {{own.queries_buffer_.Get(rows * shape.dim), shape.is_bfloat16}, shape.dim};
  own.sums_ = own.sums_buffer_.Get(rows * shape.padded_dim());
  Clear(own.sums_, rows * shape.padded_dim());
  own.keys_.Reset(shape, Panels::kDim, kBlockKeys);
  own.values_.Reset(shape, Panels::kRows, kBlockKeys);
  return own;
}

void Queries::Add(Row heads, int position) {
  Copy(heads, int64_t{shape_.sharing} * shape_.dim, queries_[int64_t{size()} * shape_.sharing]);
  positions_.push_back(position);
}

void Queries::Attend(const KeyRun& run) {
  ForEachBlock(shape_, run, positions_, [&](const KeyBlock& block) {
    for (int done = 0; done < block.count && run.length > kPageTokens; done += kPageTokens) {
      const KeyRows rows = run.at(block.first + done);
      if (rows.keys.stride == shape_.dim) rows.Fetch(std::min(kPageTokens, block.count - done));
    }
    keys_.Put(run, block, &KeyRows::keys);
    values_.Put(run, block, &KeyRows::values);
    ForEachTile(shape_, run, block, positions_,
                [&](const QueryTile& tile) { AttendTile(block, tile); });
  });
  EndTiles();
}

void Queries::AttendTile(const KeyBlock& block, const QueryTile& tile) {
  const ScoreLoops& loops = LoopsOfScores();
  const auto [scale, softcap, window] = shape_.options;
  const int first = tile.begin * shape_.sharing, rows = (tile.end - tile.begin) * shape_.sharing;
  const int padded = shape_.padded_dim();
  const int64_t size = int64_t{shape_.tile_rows()} * kScoresStride;
  float* const scores = scores_.Get(size);
  const Rows weights = {{weights_.Get(size), shape_.is_bfloat16}, kScoresStride};
  keys_.Multiply(queries_.From(first), rows, tile.keys, scores, kScoresStride);
  for (int token = tile.begin, row = 0; token < tile.end; ++token) {
    const Seen seen(shape_, block, positions_[token]);
    for (int head = 0; head < shape_.sharing; ++head, ++row) {
      if (seen.count() > 0) {
        float* const x = scores + row * kScoresStride + seen.begin;
        ScoreLoops::Running& running = running_[first + row];
        const bool is_first = running.top == -INFINITY;
        if (softcap > 0) loops.Softcap(x, seen.count(), scale, softcap, nullptr);
        const float factor = loops.Weigh(x, seen.count(), softcap > 0 ? 1 : scale, running,
                                         weights[row] + seen.begin);
        float* const sums = sums_ + (first + row) * padded;
        if (!is_first) Loops().Scale(sums, padded, factor, sums);
      }
      seen.ClearAround(weights[row], tile.keys);
    }
  }
  values_.Multiply(weights, rows, tile.keys, sums_ + first * padded, padded);
}

void Queries::Write(int token, Row heads, float* lse, int64_t lse_stride) const {
  for (int head = 0; head < shape_.sharing; ++head) {
    const int row = token * shape_.sharing + head;
    const auto [top, sum] = running_[row];
    Loops().Scale(sums_ + row * shape_.padded_dim(), shape_.dim, 1 / sum,
                  heads + head * shape_.dim);
    if (lse != nullptr) lse[head * lse_stride] = top + std::log(sum);
  }
}

}  // namespace cohort::kernels::cpu
