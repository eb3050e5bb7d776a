#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/ops.h"
#include "kernels/packed_plan.h"

namespace cohort::kernels {
namespace {

// [tokens, heads, head_dim] to float32 [kv_heads, heads / kv_heads, tokens, head_dim], and back.
at::Tensor ByHead(const at::Tensor& x, int64_t kv_heads) {
  return x.to(at::kFloat).transpose(0, 1).unflatten(0, {kv_heads, -1});
}
at::Tensor ByToken(const at::Tensor& x) { return x.flatten(0, 1).transpose(0, 1); }

// The heads that share a KV head are the rows of one product. Broadcasting would copy the keys for
// each of them.
at::Tensor Times(const at::Tensor& by_head, const at::Tensor& shared) {
  return by_head.flatten(1, 2).bmm(shared.squeeze(1)).unflatten(1, {by_head.size(1), -1});
}

// weights' @ x, summed over those heads: [keys, kv_heads, head_dim].
at::Tensor SumByKey(const at::Tensor& weights, const at::Tensor& x) {
  return weights.flatten(1, 2).mT().bmm(x.flatten(1, 2)).transpose(0, 1);
}

at::Tensor Scores(const at::Tensor& q, const at::Tensor& k, const AttentionOptions& options) {
  const at::Tensor scores = Times(q, k.mT()).mul_(options.scale);
  return options.softcap > 0 ? scores.div_(options.softcap).tanh_().mul_(options.softcap) : scores;
}

// The queries are the last of the keys.
at::Tensor Masked(const at::Tensor& scores, const AttentionOptions& options, bool causal = true) {
  const at::Tensor keys = at::arange(scores.size(-1), scores.options().dtype(at::kLong));
  const at::Tensor distance = keys.slice(0, -scores.size(-2)).unsqueeze(1).sub(keys);
  const at::Tensor hidden = distance.lt(causal ? 0 : -scores.size(-2));
  if (options.window > 0) hidden.logical_or_(distance.ge(options.window));
  return scores.masked_fill(hidden, -INFINITY);
}

struct QueryBlock {
  Segment segment;
  int begin, end;  // Its queries' rows.
  bool causal = true;

  at::Tensor Queries(const at::Tensor& all) const { return all.slice(0, begin, end); }
  at::Tensor Prefix(const at::Tensor& all) const {
    return all.narrow(0, segment.prefix_begin, segment.prefix_length);
  }
  at::Tensor Own(const at::Tensor& all) const { return all.slice(0, segment.begin, end); }
  at::Tensor Keys(const at::Tensor& all) const { return at::cat({Prefix(all), Own(all)}); }

  void AddToKeys(const at::Tensor& all, const at::Tensor& addend) const {
    Prefix(all).add_(addend.slice(0, 0, segment.prefix_length));
    Own(all).add_(addend.slice(0, segment.prefix_length));
  }
};

std::vector<QueryBlock> Blocks(const PackedPlan& plan) {
  std::vector<QueryBlock> blocks;
  for (const Segment& segment : plan.segments) {
    const int end = segment.begin + segment.length;
    for (int begin = segment.begin + segment.cached; begin < end; begin += kTwinBlockQueries) {
      blocks.push_back({segment, begin, std::min(begin + kTwinBlockQueries, end)});
    }
  }
  return blocks;
}

std::vector<QueryBlock> SpanBlocks(const PackedPlan& plan) {
  std::vector<QueryBlock> blocks;
  for (const auto [begin, length] : plan.spans) {
    const auto after = std::ranges::upper_bound(plan.segments, begin, {}, &Segment::begin);
    blocks.push_back({after[-1], begin, begin + length, /*causal=*/false});
  }
  return blocks;
}

// Writes the block's rows of `out`, and returns their masked scores.
at::Tensor Attend(const QueryBlock& block, const Qkv& qkv, const AttentionOptions& options,
                  const at::Tensor& out) {
  const int64_t kv_heads = qkv.k.size(1);
  const at::Tensor q = ByHead(block.Queries(qkv.q), kv_heads);
  const at::Tensor k = ByHead(block.Keys(qkv.k), kv_heads);
  const at::Tensor v = ByHead(block.Keys(qkv.v), kv_heads);
  at::Tensor scores = Masked(Scores(q, k, options), options, block.causal);
  block.Queries(out).copy_(ByToken(Times(scores.softmax(-1), v)));
  return scores;
}

// Writes the block's rows of grad.q, and adds to grad.k and grad.v.
void AttendBackward(const QueryBlock& block, const at::Tensor& grad_out, const Qkv& qkv,
                    const AttentionOptions& options, const Qkv& grad) {
  const int64_t kv_heads = qkv.k.size(1);
  const at::Tensor q = ByHead(block.Queries(qkv.q), kv_heads);
  const at::Tensor k = ByHead(block.Keys(qkv.k), kv_heads);
  const at::Tensor v = ByHead(block.Keys(qkv.v), kv_heads);
  const at::Tensor upstream = ByHead(block.Queries(grad_out), kv_heads);
  const at::Tensor scores = Scores(q, k, options);
  const at::Tensor weights = Masked(scores, options, block.causal).softmax(-1);
  const at::Tensor grad_scores = Times(upstream, v.mT());
  grad_scores.sub_(grad_scores.mul(weights).sum(-1, /*keepdim=*/true));
  grad_scores.mul_(weights).mul_(options.scale);
  if (options.softcap > 0) grad_scores.mul_(scores.div(options.softcap).square_().neg_().add_(1));
  block.Queries(grad.q).copy_(ByToken(Times(grad_scores, k)));
  block.AddToKeys(grad.k, SumByKey(grad_scores, q));
  block.AddToKeys(grad.v, SumByKey(weights, upstream));
}

// Those of the first `length` tokens of the listed pages.
at::Tensor SlotsIn(const at::Tensor& table, int length) {
  const at::Tensor places = at::arange(kPageTokens, table.options().dtype(at::kLong));
  return places.add(table.unsqueeze(1), /*alpha=*/kPageTokens).flatten().narrow(0, 0, length);
}

}  // namespace

at::Tensor Ops::DecodeAttention(const NewTokens& tokens, const KvPages& cache,
                                const DecodeLayout& layout, const AttentionOptions& options,
                                Margins margins) const {
  const Qkv qkv = SplitAndRotate(tokens.joined, tokens.heads, tokens.rotary,
                                 tokens.heads.kv_heads > 0 ? &cache : nullptr, tokens.slots);
  return AttendToCache(qkv.q, cache, layout, options, margins);
}

at::Tensor Ops::AttendToCache(const at::Tensor& q, const KvPages& cache, const DecodeLayout& layout,
                              const AttentionOptions& options, Margins margins) const {
  const at::Tensor on_host[] = {layout.group_starts.cpu(), layout.prompt_lengths.cpu(),
                                layout.own_lengths.cpu()};
  const int* const starts = on_host[0].const_data_ptr<int>();
  const int* const prompt_lengths = on_host[1].const_data_ptr<int>();
  const int* const own_lengths = on_host[2].const_data_ptr<int>();
  const int64_t kv_heads = cache.keys.size(1);
  at::Tensor out = q.new_zeros(q.sizes());
  for (int group = 0; group < q.size(0); ++group) {
    for (int row = starts[group]; row < starts[group + 1]; ++row) {
      const Qkv seen =
          cache.Read(at::cat({SlotsIn(layout.prompt_pages[group], prompt_lengths[group]),
                              SlotsIn(layout.own_pages[row], own_lengths[row])}),
                     q.scalar_type());
      const at::Tensor scores =
          Scores(ByHead(q.narrow(0, row, 1), kv_heads), ByHead(seen.k, kv_heads), options);
      out.narrow(0, row, 1).copy_(
          ByToken(Times(Masked(scores, options).softmax(-1), ByHead(seen.v, kv_heads))));
    }
  }
  return CopyWithMargins(out, margins);
}

AttentionOutput Ops::PackedAttention(const Qkv& qkv, const PackedPlan& plan,
                                     const AttentionOptions& options, Margins margins) const {
  AttentionOutput result = {.out = EmptyHeads(qkv.q, margins),
                            .lse = qkv.q.new_empty({qkv.q.size(1), plan.tokens}, at::kFloat)};
  for (const QueryBlock& block : Blocks(plan)) {
    const at::Tensor scores = Attend(block, qkv, options, result.out);
    block.Queries(result.lse.t()).copy_(ByToken(scores.logsumexp(-1)));
  }
  return result;
}

Qkv KeysAfterCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots,
                   const PackedPlan& plan) {
  Qkv all = cache.Read(slots, qkv.q.scalar_type());
  // A learner may take over a new prompt's products, so FP8's rounding must stay out of them.
  if (cache.is_fp8()) {
    all.k.index_copy_(0, plan.new_rows, qkv.k);
    all.v.index_copy_(0, plan.new_rows, qkv.v);
  }
  return all;
}

at::Tensor Ops::AttendAfterCache(const Qkv& qkv, const KvPages& cache, const at::Tensor& slots,
                                 const PackedPlan& plan, const AttentionOptions& options) const {
  const at::Tensor& q = qkv.q;
  Qkv all = KeysAfterCache(qkv, cache, slots, plan);
  // The cached rows of the queries, and of the result, are never touched.
  all.q = q.new_empty({plan.tokens, q.size(1), q.size(2)}).index_copy_(0, plan.new_rows, q);
  const at::Tensor out = PackedAttention(all, plan, options).out;
  AttendWithinSpans(all, plan, options, out);
  return out.index_select(0, plan.new_rows);
}

Qkv Ops::PackedAttentionBackward(const at::Tensor& grad_out, const Qkv& qkv,
                                 const AttentionOutput& /*output*/, const PackedPlan& plan,
                                 const AttentionOptions& options) const {
  const Qkv grad = {qkv.q.new_empty(qkv.q.sizes()), qkv.k.new_zeros(qkv.k.sizes(), at::kFloat),
                    qkv.v.new_zeros(qkv.v.sizes(), at::kFloat)};
  for (const QueryBlock& block : Blocks(plan)) AttendBackward(block, grad_out, qkv, options, grad);
  return {grad.q, grad.k.to(qkv.k.scalar_type()), grad.v.to(qkv.v.scalar_type())};
}

void AttendWithinSpans(const Qkv& qkv, const PackedPlan& plan, const AttentionOptions& options,
                       const at::Tensor& out) {
  for (const QueryBlock& block : SpanBlocks(plan)) Attend(block, qkv, options, out);
}

void AttendWithinSpansBackward(const at::Tensor& grad_out, const Qkv& qkv, const PackedPlan& plan,
                               const AttentionOptions& options, const Qkv& grad) {
  for (const QueryBlock& block : SpanBlocks(plan))
    AttendBackward(block, grad_out, qkv, options, grad);
}

}  // namespace cohort::kernels
