// Packed attention's backward pass. A prefix and its samples add to the same keys' gradients, so
// one thread takes them all, for one KV head.

#include <algorithm>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/heads.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/scores.h"
#include "kernels/cpu/tile.h"
#include "kernels/pointers.h"

namespace cohort::kernels {
namespace cpu {
namespace {

// One KV head's part of each tensor, from the family's first row on.
struct FamilyRows {
  Rows q, k, v, out, grad_out, grad_q, grad_k, grad_v;
  const float* lse;
  int64_t lse_stride;
};

class FamilyGradient {
 public:
  void Compute(const HeadShape& shape, const FamilyRows& rows, std::span<const Segment> family) {
    shape_ = shape;
    rows_ = rows;
    positions_.clear();
    for (const Segment& segment : family) {
      for (int i = 0; i < segment.length; ++i) positions_.push_back(segment.prefix_length + i);
    }
    const int tokens = static_cast<int>(positions_.size());
    Prepare(tokens);
    for (const Segment& segment : family) {
      const int begin = segment.begin - family[0].begin;
      AddKeys(segment, begin, segment.prefix_length > 0 ? begin + segment.length : tokens);
    }
    EndTiles();
    for (int64_t row = 0; row < int64_t{tokens} * shape.sharing; ++row)
      Loops().Scale(grad_q_ + row * shape.padded_dim(), shape.dim, 1, Head(rows.grad_q, row));
  }

 private:
  // A row is a token's head.
  Row Head(Rows tokens, int64_t row) const {
    return tokens[row / shape_.sharing] + row % shape_.sharing * shape_.dim;
  }

  void Prepare(int64_t tokens) {
    queries_.resize(tokens * shape_.sharing);
    for (int64_t row = 0; row < std::ssize(queries_); ++row) {
      queries_[row] = {rows_.lse[row % shape_.sharing * rows_.lse_stride + row / shape_.sharing],
                       Loops().Dot(Head(rows_.out, row), Head(rows_.grad_out, row), shape_.dim)};
    }
    grad_q_ = grad_q_buffer_.Get(std::ssize(queries_) * shape_.padded_dim());
    Clear(grad_q_, std::ssize(queries_) * shape_.padded_dim());
    keys_.Reset(shape_, Panels::kDim, kBlockKeys);
    values_.Reset(shape_, Panels::kDim, kBlockKeys);
    key_rows_.Reset(shape_, Panels::kRows, kBlockKeys);
    tile_rows_.Reset(shape_, Panels::kRows, shape_.tile_rows());
  }

  // The segment's keys, which begin at the token `begin`, and are seen by those up to `end`.
  void AddKeys(const Segment& segment, int begin, int end) {
    const auto at = [&](int key) {
      return KeyRows{rows_.k.From(begin + key), rows_.v.From(begin + key)};
    };
    const KeyRun run = {segment.prefix_length, segment.length, begin, end, at};
    const int padded = shape_.padded_dim();
    float* const grad_k = sums_.Get(int64_t{2} * kBlockKeys * padded);
    float* const grad_v = grad_k + kBlockKeys * padded;
    ForEachBlock(shape_, run, positions_, [&](const KeyBlock& block) {
      keys_.Put(run, block, &KeyRows::keys);
      key_rows_.Put(run, block, &KeyRows::keys);
      values_.Put(run, block, &KeyRows::values);
      for (float* const sums : {grad_k, grad_v}) Clear(sums, int64_t{block.count} * padded);
      ForEachTile(shape_, run, block, positions_,
                  [&](const QueryTile& tile) { AddTile(block, tile, grad_k, grad_v); });
      for (const auto& [sums, to] : {std::pair(grad_k, rows_.grad_k), {grad_v, rows_.grad_v}})
        Loops().EndProduct({sums, padded}, block.count, shape_.dim, {1},
                           to.From(begin + block.first));
    });
  }

  Rows Gather(Rows tokens, const QueryTile& tile, Buffer<float>& buffer) const {
    const int64_t width = int64_t{shape_.sharing} * shape_.dim;
    const Row all(buffer.Get(shape_.tile_tokens() * width), shape_.is_bfloat16);
    for (int i = 0; i < tile.end - tile.begin; ++i)
      Copy(tokens[tile.begin + i], width, all + i * width);
    return {all, shape_.dim};
  }

  // sums += weights' @ x, for weights: [rows, keys] and x: [rows, dim].
  void AddByKey(Rows weights, Rows x, int rows, int keys, float* sums) {
    const int stride = RoundUp(shape_.tile_rows(), kColumnStep) + kColumnStep;
    Word* const turned = turned_.Get(int64_t{kPanelWidth} * stride);
    Word* const panel = panel_.Get(int64_t{kPanelWidth} * stride);
    const Rows left = {{turned, shape_.is_bfloat16}, shape_.is_bfloat16 ? 2 * stride : stride};
    tile_rows_.Put(x, 0, rows);
    for (int first = 0; first < keys; first += kPanelWidth) {
      const int count = std::min(kPanelWidth, keys - first);
      PanelFromRows(weights.From(0, first), rows, count, panel);
      TransposeWords(panel, kPanelWidth * sizeof(Word), WordsOf(rows, shape_.is_bfloat16),
                     RoundUp(count, kColumnStep) * sizeof(Word), turned, stride);
      tile_rows_.Multiply(left, count, rows, sums + first * shape_.padded_dim(),
                          shape_.padded_dim());
    }
  }

  void AddTile(const KeyBlock& block, const QueryTile& tile, float* grad_k, float* grad_v) {
    const ScoreLoops& loops = LoopsOfScores();
    const auto [scale, softcap, window] = shape_.options;
    const int rows = (tile.end - tile.begin) * shape_.sharing;
    const int64_t first = int64_t{tile.begin} * shape_.sharing;
    const int64_t size = int64_t{shape_.tile_rows()} * kScoresStride;
    float* const scores = scores_.Get(4 * size);
    float* const grad_weights = scores + size;
    const Rows weights = {{scores + 2 * size, shape_.is_bfloat16}, kScoresStride};
    const Rows grad_scores = {{scores + 3 * size, shape_.is_bfloat16}, kScoresStride};
    const Rows q = Gather(rows_.q, tile, q_), upstream = Gather(rows_.grad_out, tile, upstream_);
    keys_.Multiply(q, rows, tile.keys, scores, kScoresStride);
    values_.Multiply(upstream, rows, tile.keys, grad_weights, kScoresStride);
    float slope[kScoresStride];
    for (int token = tile.begin, row = 0; token < tile.end; ++token) {
      const Seen seen(shape_, block, positions_[token]);
      for (int head = 0; head < shape_.sharing; ++head, ++row) {
        const int at = row * kScoresStride + seen.begin;
        if (softcap > 0) loops.Softcap(scores + at, seen.count(), scale, softcap, slope);
        loops.WeighBackward(scores + at, grad_weights + at, softcap > 0 ? slope : nullptr,
                            seen.count(), softcap > 0 ? 1 : scale, scale, queries_[first + row],
                            weights.first + at, grad_scores.first + at);
        seen.ClearAround(weights[row], tile.keys);
        seen.ClearAround(grad_scores[row], tile.keys);
      }
    }
    const int padded = shape_.padded_dim();
    key_rows_.Multiply(grad_scores, rows, tile.keys, grad_q_ + first * padded, padded);
    AddByKey(grad_scores, q, rows, tile.keys, grad_k);
    AddByKey(weights, upstream, rows, tile.keys, grad_v);
  }

  HeadShape shape_ = {};
  FamilyRows rows_ = {};
  std::vector<int> positions_;
  std::vector<ScoreLoops::Query> queries_;
  float* grad_q_ = nullptr;
  Panels keys_, values_, key_rows_, tile_rows_;
  Buffer<float> grad_q_buffer_, sums_, scores_, q_, upstream_;
  Buffer<Word> turned_, panel_;
};

}  // namespace
}  // namespace cpu

Qkv CpuOps::PackedAttentionBackward(const at::Tensor& grad_out, const Qkv& qkv,
                                    const AttentionOutput& output, const PackedPlan& plan,
                                    const AttentionOptions& options) const {
  const int64_t kv_heads = qkv.k.size(1);
  const cpu::HeadShape shape = cpu::ShapeOf(qkv.q, kv_heads, options);
  Qkv grad = {EmptyLike(qkv.q), EmptyLike(qkv.k), EmptyLike(qkv.v)};
  const std::vector<std::span<const Segment>> families = cpu::Families(plan);
  cpu::ParallelFor(std::ssize(families) * kv_heads, cpu::kCostOfAHead, [&](int64_t task) {
    const std::span<const Segment> family = families[task / kv_heads];
    const int kv_head = task % kv_heads, head = kv_head * shape.sharing, first = family[0].begin;
    const auto many = [&](const at::Tensor& x) { return cpu::HeadsFrom(x, head).From(first); };
    const auto one = [&](const at::Tensor& x) { return cpu::HeadsFrom(x, kv_head).From(first); };
    thread_local cpu::FamilyGradient gradient;
    gradient.Compute(shape,
                     {many(qkv.q), one(qkv.k), one(qkv.v), many(output.out), many(grad_out),
                      many(grad.q), one(grad.k), one(grad.v),
                      Data(output.lse) + int64_t{head} * plan.tokens + first, plan.tokens},
                     family);
  });
  return grad;
}

}  // namespace cohort::kernels
