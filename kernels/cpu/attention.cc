// Both kinds of attention as small matrix products that stay in the cache. The query heads that
// share a KV head are rows of one product, and keys and values are read where they lie.

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/rows.h"
#include "kernels/packed_plan.h"
#include "kernels/pointers.h"

// The BLAS inside LibTorch. A tensor op costs more than these products, and may not run in
// at::parallel_for.
extern "C" void sgemm_(const char* transpose_a, const char* transpose_b, const int* m, const int* n,
                       const int* k, const float* alpha, const float* a, const int* a_stride,
                       const float* b, const int* b_stride, const float* beta, float* c,
                       const int* c_stride);

namespace cohort::kernels {
namespace {

struct Matrix {
  float* data;
  int rows, columns, stride;
  bool is_transposed = false;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix Rows(int first, int count) const { return {(*this)[first], count, columns, stride}; }
  Matrix Columns(int first, int count) const { return {data + first, rows, count, stride}; }
  Matrix T() const { return {data, columns, rows, stride, true}; }
};

// c = factor * a b + keep * c. BLAS is column-major, so it is given the transposed equation.
void Product(const Matrix& a, const Matrix& b, float factor, float keep, const Matrix& c) {
  sgemm_(b.is_transposed ? "T" : "N", a.is_transposed ? "T" : "N", &c.columns, &c.rows, &a.columns,
         &factor, b.data, &b.stride, a.data, &a.stride, &keep, c.data, &c.stride);
}

Matrix Zeros(std::vector<float>& storage, int rows, int columns) {
  storage.assign(static_cast<size_t>(rows) * columns, 0);
  return {storage.data(), rows, columns, columns};
}

// The heads of x: [tokens, heads, head_dim] that belong to one KV head, with a row per token.
Matrix HeadsOf(const at::Tensor& x, int kv_head, int kv_heads) {
  const int stride = x.size(1) * x.size(2);
  const int width = stride / kv_heads;
  return {Data(x) + kv_head * width, static_cast<int>(x.size(0)), width, stride};
}

// Copies HeadsOf's rows into a matrix with a row per head, and back.
Matrix Gather(const Matrix& heads, int head_dim, std::vector<float>& storage) {
  const Matrix out = Zeros(storage, heads.rows * heads.columns / head_dim, head_dim);
  for (int64_t t = 0; t < heads.rows; ++t) {
    std::copy_n(heads[t], heads.columns, out.data + t * heads.columns);
  }
  return out;
}
void Scatter(const Matrix& gathered, const Matrix& heads) {
  for (int64_t t = 0; t < heads.rows; ++t) {
    std::copy_n(gathered.data + t * heads.columns, heads.columns, heads[t]);
  }
}

// The columns [first, first + count) that the query in `column` sees.
std::pair<int, int> Visible(int column, const AttentionOptions& options) {
  const int count = options.window > 0 ? std::min(column + 1, options.window) : column + 1;
  return {column + 1 - count, count};
}

// Turns a row of scores into weights, which are 0 where the query does not see. Returns the
// log-sum-exp. `slope` gets the soft-cap's derivative, from the first visible column on.
float Softmax(float* row, int columns, int column, const AttentionOptions& options,
              float* slope = nullptr) {
  const auto [first, count] = Visible(column, options);
  float* const seen = row + first;
  if (options.softcap > 0) cpu::Softcap(seen, count, options.softcap, slope);
  const float top = cpu::Max(seen, count);
  const float sum = cpu::Exponentiate(seen, count, top, seen);
  cpu::Scale(seen, count, 1 / sum);
  std::fill(row, seen, 0);
  std::fill(seen + count, row + columns, 0);
  return top + std::log(sum);
}

// Consecutive queries of one segment. Their keys are the prefix, then the segment up to the last.
struct Tile {
  Segment segment;
  int begin, count;

  int Keys() const { return Column(count); }
  int Column(int query) const { return segment.prefix_length + begin - segment.begin + query; }

  // Calls visit(first row, first column, count) for each run of keys.
  void ForEachRun(absl::FunctionRef<void(int, int, int)> visit) const {
    if (segment.prefix_length > 0) visit(segment.prefix_begin, 0, segment.prefix_length);
    visit(segment.begin, segment.prefix_length, Keys() - segment.prefix_length);
  }

  // a times the transposed keys or values.
  Matrix Scores(const Matrix& a, const Matrix& keys, float factor,
                std::vector<float>& storage) const {
    const Matrix scores = Zeros(storage, a.rows, Keys());
    ForEachRun([&](int row, int column, int n) {
      Product(a, keys.Rows(row, n).T(), factor, 1, scores.Columns(column, n));
    });
    return scores;
  }

  // `weights` times the keys or values.
  Matrix Mix(const Matrix& weights, const Matrix& values, std::vector<float>& storage) const {
    const Matrix out = Zeros(storage, weights.rows, values.columns);
    ForEachRun([&](int row, int column, int n) {
      Product(weights.Columns(column, n), values.Rows(row, n), 1, 1, out);
    });
    return out;
  }
};

std::vector<Tile> Tiles(const PackedPlan& plan) {
  constexpr int kTileQueries = 32;
  std::vector<Tile> tiles;
  for (const Segment& segment : plan.segments) {
    for (int done = 0; done < segment.length; done += kTileQueries) {
      tiles.push_back(
          {segment, segment.begin + done, std::min(kTileQueries, segment.length - done)});
    }
  }
  return tiles;
}

struct Scratch {
  std::vector<float> queries, weights, result, upstream, grad_scores, slope;
};

Scratch& ThreadScratch() {
  thread_local Scratch scratch;
  return scratch;
}

constexpr int64_t kCostOfATask = 1 << 16;

}  // namespace

at::Tensor CpuOps::DecodeAttention(const at::Tensor& q, const KvPages& cache,
                                   const DecodeLayout& layout, const AttentionOptions& options,
                                   Margins margins) const {
  if (!IsFloat32(q)) return Ops::DecodeAttention(q, cache, layout, options, margins);
  const int kv_heads = cache.keys.size(1), sharing = q.size(1) / kv_heads, dim = q.size(2);
  const int* const starts = Data<int>(layout.group_starts);
  const int groups = std::lower_bound(starts, starts + q.size(0), starts[q.size(0)]) - starts;
  at::Tensor out = q.new_zeros(q.sizes());
  cpu::ParallelFor(int64_t{groups} * kv_heads, kCostOfATask, [&](int64_t task) {
    const int group = task / kv_heads, kv_head = task % kv_heads;
    const int first = starts[group], samples = starts[group + 1] - first;
    const int prompt = Data<int>(layout.prompt_lengths)[group];
    const int* const own = Data<int>(layout.own_lengths) + first;

    // Calls visit(first query row, query rows, first column, tokens) for each page of `pages`.
    const auto for_each_page = [&](const at::Tensor& pages, const auto& visit) {
      const auto walk = [&](const at::Tensor& tables, int table, int length, int row, int rows,
                            int column) {
        const int* page = Data<int>(tables) + table * tables.size(1);
        for (int done = 0; done < length; done += kPageTokens, ++page) {
          float* const data =
              Data(pages) + (int64_t{*page} * kv_heads + kv_head) * kPageTokens * dim;
          visit(row, rows, column + done,
                Matrix{data, std::min(kPageTokens, length - done), dim, dim});
        }
      };
      walk(layout.prompt_pages, group, prompt, 0, samples * sharing, 0);
      for (int s = 0; s < samples; ++s) {
        walk(layout.own_pages, first + s, own[s], s * sharing, sharing, prompt);
      }
    };

    Scratch& scratch = ThreadScratch();
    const Matrix queries =
        Gather(HeadsOf(q, kv_head, kv_heads).Rows(first, samples), dim, scratch.queries);
    const Matrix weights =
        Zeros(scratch.weights, queries.rows, prompt + *std::max_element(own, own + samples));
    for_each_page(cache.keys, [&](int row, int rows, int column, const Matrix& keys) {
      Product(queries.Rows(row, rows), keys.T(), options.scale, 1,
              weights.Rows(row, rows).Columns(column, keys.rows));
    });
    for (int row = 0; row < weights.rows; ++row) {
      Softmax(weights[row], weights.columns, prompt + own[row / sharing] - 1, options);
    }
    const Matrix result = Zeros(scratch.result, queries.rows, dim);
    for_each_page(cache.values, [&](int row, int rows, int column, const Matrix& values) {
      Product(weights.Rows(row, rows).Columns(column, values.rows), values, 1, 1,
              result.Rows(row, rows));
    });
    Scatter(result, HeadsOf(out, kv_head, kv_heads).Rows(first, samples));
  });
  return CopyWithMargins(out, margins);
}

AttentionOutput CpuOps::PackedAttention(const Qkv& qkv, const PackedPlan& plan,
                                        const AttentionOptions& options) const {
  if (!IsFloat32(qkv.q)) return Ops::PackedAttention(qkv, plan, options);
  const int kv_heads = qkv.k.size(1), sharing = qkv.q.size(1) / kv_heads, dim = qkv.q.size(2);
  AttentionOutput result = {.out = EmptyLike(qkv.q),
                            .lse = qkv.q.new_empty({qkv.q.size(1), plan.tokens})};
  const Matrix lse = {Data(result.lse), kv_heads * sharing, plan.tokens, plan.tokens};
  const std::vector<Tile> tiles = Tiles(plan);
  cpu::ParallelFor(tiles.size() * kv_heads, kCostOfATask, [&](int64_t task) {
    const Tile& tile = tiles[task % tiles.size()];
    const int kv_head = task / tiles.size();
    const auto heads = [&](const at::Tensor& x) { return HeadsOf(x, kv_head, kv_heads); };
    Scratch& scratch = ThreadScratch();
    const Matrix queries = Gather(heads(qkv.q).Rows(tile.begin, tile.count), dim, scratch.queries);
    const Matrix weights = tile.Scores(queries, heads(qkv.k), options.scale, scratch.weights);
    for (int row = 0; row < weights.rows; ++row) {
      lse[kv_head * sharing + row % sharing][tile.begin + row / sharing] =
          Softmax(weights[row], weights.columns, tile.Column(row / sharing), options);
    }
    Scatter(tile.Mix(weights, heads(qkv.v), scratch.result),
            heads(result.out).Rows(tile.begin, tile.count));
  });
  return result;
}

Qkv CpuOps::PackedAttentionBackward(const at::Tensor& grad_out, const Qkv& qkv,
                                    const AttentionOutput& output, const PackedPlan& plan,
                                    const AttentionOptions& options) const {
  if (!IsFloat32(qkv.q)) return Ops::PackedAttentionBackward(grad_out, qkv, output, plan, options);
  const int kv_heads = qkv.k.size(1), sharing = qkv.q.size(1) / kv_heads, dim = qkv.q.size(2);
  Qkv grad = {EmptyLike(qkv.q), qkv.k.new_zeros(qkv.k.sizes()), qkv.v.new_zeros(qkv.v.sizes())};

  // A prefix and its samples add to the same key gradients, so one thread takes them all.
  const std::vector<Tile> tiles = Tiles(plan);
  std::vector<size_t> families;
  for (size_t i = 0; i < tiles.size(); ++i) {
    if (tiles[i].Column(0) == 0) families.push_back(i);
  }
  families.push_back(tiles.size());

  cpu::ParallelFor((families.size() - 1) * kv_heads, kCostOfATask, [&](int64_t task) {
    const int family = task / kv_heads, kv_head = task % kv_heads;
    const auto heads = [&](const at::Tensor& x) { return HeadsOf(x, kv_head, kv_heads); };
    Scratch& scratch = ThreadScratch();
    for (size_t i = families[family]; i < families[family + 1]; ++i) {
      const Tile& tile = tiles[i];
      const auto own = [&](const at::Tensor& x) { return heads(x).Rows(tile.begin, tile.count); };
      const Matrix queries = Gather(own(qkv.q), dim, scratch.queries);
      const Matrix upstream = Gather(own(grad_out), dim, scratch.upstream);
      const Matrix weights = tile.Scores(queries, heads(qkv.k), options.scale, scratch.weights);
      const Matrix grad_scores = tile.Scores(upstream, heads(qkv.v), 1, scratch.grad_scores);
      scratch.slope.resize(weights.columns);
      for (int row = 0; row < weights.rows; ++row) {
        const int column = tile.Column(row / sharing);
        Softmax(weights[row], weights.columns, column, options, scratch.slope.data());
        cpu::SoftmaxBackward(weights[row], cpu::Dot(weights[row], grad_scores[row], column + 1),
                             options.scale, weights.columns, grad_scores[row]);
        if (options.softcap == 0) continue;
        const auto [first, count] = Visible(column, options);
        cpu::Multiply(grad_scores[row] + first, scratch.slope.data(), count);
      }
      Scatter(tile.Mix(grad_scores, heads(qkv.k), scratch.result), own(grad.q));
      tile.ForEachRun([&](int row, int column, int n) {
        Product(grad_scores.Columns(column, n).T(), queries, 1, 1, heads(grad.k).Rows(row, n));
        Product(weights.Columns(column, n).T(), upstream, 1, 1, heads(grad.v).Rows(row, n));
      });
    }
  });
  return grad;
}

}  // namespace cohort::kernels
