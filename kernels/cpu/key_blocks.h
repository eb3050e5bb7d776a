#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "kernels/cpu/buffer.h"
#include "kernels/cpu/panels.h"
#include "kernels/packed_attention.h"

// What attention's two passes share. Both take one KV head, and put a block of its keys at a time
// into panels. Past each go tiles of queries, whose rows are the heads that share it.
namespace cohort::kernels::cpu {

inline constexpr int kBlockKeys = 256;
// Between the rows of a tile's scores, which loops may overrun by a vector.
inline constexpr int kScoresStride = kBlockKeys + 2 * kColumnStep;

struct HeadShape {
  int tile_tokens() const { return std::max(96 / sharing, 1); }
  int tile_rows() const { return tile_tokens() * sharing; }
  int padded_dim() const { return RoundUp(dim, kColumnStep); }

  int sharing, dim;
  bool is_bfloat16;
  AttentionOptions options;
};

struct KeyRows {
  // For a page's rows. Pages lie too far apart for the processor to foresee them.
  void Fetch(int count) const {
    for (const Rows& rows : {keys, values}) FetchRows(rows, 1, count * rows.stride);
  }

  Rows keys, values;
};

// Consecutive keys of a sequence, and the query tokens [begin, end) that may see them.
struct KeyRun {
  int position, length;
  int begin, end;
  // The rows from a multiple of kPageTokens up to the next.
  absl::FunctionRef<KeyRows(int)> at;
};

// Some of a run's keys, from its `first` on.
struct KeyBlock {
  int first, count, position;
};

// The query tokens [begin, end), which see none of a block's keys from `keys` on.
struct QueryTile {
  int begin, end, keys;
};

// Leaves out the blocks and tiles that do not meet. `positions` are the query tokens'.
void ForEachBlock(const HeadShape& shape, const KeyRun& run, std::span<const int> positions,
                  absl::FunctionRef<void(const KeyBlock&)> visit);
void ForEachTile(const HeadShape& shape, const KeyRun& run, const KeyBlock& block,
                 std::span<const int> positions, absl::FunctionRef<void(const QueryTile&)> visit);

// The keys [begin, end) of a block that the query at `position` sees.
struct Seen {
  Seen(const HeadShape& shape, const KeyBlock& block, int position);
  int count() const { return end - begin; }
  // Zeroes the rest of a tile's row of weights, up to a whole word.
  void ClearAround(Row weights, int keys) const;

  int begin, end;
};

// Rows of [count, dim], as the right side of a product that adds along one or the other.
class Panels {
 public:
  enum Along { kDim, kRows };

  void Reset(const HeadShape& shape, Along along, int most_rows);
  // `first` is even, and the rows do not cross a multiple of kPanelWidth.
  void Put(Rows rows, int first, int count);
  // A block's keys, or its values.
  void Put(const KeyRun& run, const KeyBlock& block, Rows KeyRows::* part);

  // With the first `count` rows: writes left @ rows' along kDim, and adds left @ rows along kRows.
  void Multiply(Rows left, int left_rows, int count, float* sums, int sums_stride) const;

 private:
  Along along_ = kDim;
  int dim_ = 0, words_ = 0;
  bool is_bfloat16_ = false;
  Word* data_ = nullptr;
  Buffer<Word> buffer_;
};

}  // namespace cohort::kernels::cpu
