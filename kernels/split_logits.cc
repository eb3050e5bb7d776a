#include "kernels/split_logits.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include "kernels/reference/scores.h"
#include "kernels/scratch.h"

namespace cohort::kernels {
namespace {

// Bans the scores below the highest one from which up the `weights` of all shards' ids reach
// `wanted`: [rows, 1]. It is found by its bits, a histogram of some of them at a time.
void KeepTop(const at::Tensor& scores, const at::Tensor& weights, const at::Tensor& wanted,
             const ShardGroup& shards) {
  // As integers from 0, these have the order of the floats. Adding 0 turns -0 into 0.
  const at::Tensor bits = scores.add(0).view(at::kInt).to(at::kLong);
  bits.bitwise_xor_(bits.bitwise_right_shift(63).bitwise_and_(INT32_MAX)).sub_(INT32_MIN);
  const at::Tensor found = bits.new_zeros({scores.size(0), 1});
  for (const auto& [shift, width] : {std::pair(21, 11), {10, 11}, {0, 10}}) {
    const int bins = 1 << width;
    // The first and the last bin take what lies outside the bits found so far.
    const at::Tensor bin = bits.bitwise_right_shift(shift).sub_(found.mul_(bins)).clamp_(-1, bins);
    const at::Tensor counted =
        weights.new_zeros({scores.size(0), bins + 2}).scatter_add_(1, bin.add_(1), weights);
    const at::Tensor from_top = shards.Sum(counted.slice(1, 1)).flip(1).cumsum(1).flip(1);
    found.add_(from_top.slice(1, 1, bins).ge(wanted).sum(1, /*keepdim=*/true));
  }
  scores.masked_fill_(bits.lt(found), -INFINITY);
}

// Each block's log-sum-exp over all shards: [rows, blocks].
at::Tensor BlockMassesOf(const at::Tensor& scores, const SplitVocabulary& vocabulary) {
  const int64_t before = vocabulary.first % kSampleBlock, first = vocabulary.first / kSampleBlock;
  const int64_t after = -(before + scores.size(1)) & (kSampleBlock - 1);
  const at::Tensor own = at::constant_pad_nd(scores, {before, after}, -INFINITY)
                             .unflatten(1, {-1, kSampleBlock})
                             .logsumexp(2);
  const int64_t blocks = (vocabulary.size + kSampleBlock - 1) / kSampleBlock;
  const at::Tensor placed =
      at::constant_pad_nd(own, {first, blocks - first - own.size(1)}, -INFINITY);
  return vocabulary.shards.Stack(placed).logsumexp(0);
}

// hidden[t] · rows[t] in float32, with few temporaries.
at::Tensor RowProducts(const at::Tensor& hidden, const at::Tensor& rows) {
  const at::Tensor products = hidden.new_empty({hidden.size(0)}, at::kFloat);
  for (int64_t begin = 0; begin < hidden.size(0); begin += kSplitProductRows) {
    const auto some = [&](const at::Tensor& all) {
      return all.slice(0, begin, begin + kSplitProductRows);
    };
    some(products).copy_(some(hidden).to(at::kFloat).mul(some(rows)).sum(1));
  }
  return products;
}

}  // namespace

Samples SampleSplit(const at::Tensor& logits, const at::Tensor& keys,
                    const SamplingOptions& options, const SplitVocabulary& vocabulary,
                    bool narrows) {
  const ShardGroup& shards = vocabulary.shards;
  const std::vector<at::Tensor> columns = options.rows.chunk(3, 1);
  const at::Tensor is_greedy = columns[0].eq(0);
  const at::Tensor is_sound = logits.lt(INFINITY).all(1, /*keepdim=*/true);
  const at::Tensor scores = reference::Scores(reference::Capped(logits, options.softcap),
                                              columns[0].masked_fill(is_greedy, 1), options.banned);
  at::Tensor masses = BlockMassesOf(scores, vocabulary);
  const at::Tensor total = masses.logsumexp(1, /*keepdim=*/true);
  if (narrows) {
    const at::Tensor top_k = columns[1].to(at::kDouble), top_p = columns[2].to(at::kDouble);
    KeepTop(scores, top_k.new_ones({1}).expand_as(scores), top_k.masked_fill(top_k.eq(0), INFINITY),
            shards);
    const at::Tensor kept = BlockMassesOf(scores, vocabulary).logsumexp(1, /*keepdim=*/true);
    KeepTop(scores, scores.to(at::kDouble).sub_(kept).exp_(),
            top_p.masked_fill(top_p.ge(1), INFINITY), shards);
    masses = BlockMassesOf(scores, vocabulary);
  }

  const at::Tensor blocks = at::arange(masses.size(1), keys.options());
  const at::Tensor block =
      masses.add(reference::GumbelNoise(keys, kBlockNoise, blocks)).argmax(1, /*keepdim=*/true);
  const at::Tensor ids = block.mul(kSampleBlock).add(at::arange(kSampleBlock, keys.options()));
  const at::Tensor places = ids.sub(vocabulary.first);
  const at::Tensor own = places.clamp(0, scores.size(1) - 1);
  const auto [noisy, best] = scores.gather(1, own)
                                 .add_(reference::GumbelNoise(keys, kTokenNoise, ids))
                                 .masked_fill_(own.ne(places), -INFINITY)
                                 .max(1, /*keepdim=*/true);
  const auto [top, likeliest] = scores.max(1, /*keepdim=*/true);
  const at::Tensor place = likeliest.where(is_greedy, own.gather(1, best));

  // Each shard offers its best id, which a float32 holds exactly, and the best offer wins.
  const at::Tensor offers =
      shards.Stack(at::cat({top.where(is_greedy, noisy), place.add(vocabulary.first).to(at::kFloat),
                            scores.gather(1, place).sub_(total), is_sound.to(at::kFloat)},
                           1));
  const at::Tensor winner = offers.select(2, 0).argmax(0, /*keepdim=*/true);
  const auto won = [&](int column) { return offers.select(2, column).gather(0, winner)[0]; };
  const at::Tensor logprobs = won(2);
  const at::Tensor is_broken =
      offers.select(2, 3).all(0).logical_and(logprobs.isfinite()).logical_not();
  return {.tokens = won(1).to(at::kLong).masked_fill_(is_broken, -1),
          .logprobs = logprobs.masked_fill(is_broken, NAN)};
}

// Each shard runs the fused kernel on its own ids. Where the target is another shard's, one of its
// own stands in, whose score then gives the shard's log-sum-exp. With w as the shard's share of the
// probability, the gradient is the sum over shards of w · (the kernel's), less w · (that of the
// score of the id that it took), plus the gradient of the target's score.
TokenLogProbs SplitLogProbs(const at::Tensor& hidden, const Matrix& weight,
                            const at::Tensor& targets, const LogitOptions& options, bool with_grad,
                            const SplitVocabulary& vocabulary) {
  const at::Tensor places = targets.sub(vocabulary.first);
  const at::Tensor owns = places.ge(0).logical_and_(places.lt(RowsOf(weight)));
  const at::Tensor banned =
      options.banned.defined() ? options.banned : owns.new_zeros({RowsOf(weight)});
  const at::Tensor taken = places.where(owns, banned.to(at::kByte).argmin());
  const at::Tensor is_empty = banned.all();
  const TokenLogProbs own = FusedLogProbs(hidden, weight, taken, options, with_grad);

  const at::Tensor rows = SelectRows(weight, taken);
  const at::Tensor capped = reference::Capped(RowProducts(hidden, rows), options.softcap);
  const at::Tensor mass = capped.div(options.temperature).sub_(own.logprobs);
  const at::Tensor all = vocabulary.shards.Stack(
      at::stack({mass.masked_fill_(is_empty, -INFINITY), own.entropy.masked_fill(is_empty, 0),
                 own.logprobs.where(owns, 0), owns.to(at::kFloat)}));
  const at::Tensor log_shares = all.select(1, 0).log_softmax(0), shares = log_shares.exp();
  TokenLogProbs result = {
      .logprobs = log_shares.where(all.select(1, 3).ne(0), 0).add_(all.select(1, 2)).sum(0),
      .entropy = shares.mul(all.select(1, 1)).sub_(shares.xlogy(shares)).sum(0)};
  if (!with_grad) return result;

  const at::Tensor log_share = log_shares[vocabulary.shards.index()];
  const at::Tensor factor = log_share.expm1().where(owns, log_share.exp());
  factor.div_(-options.temperature);
  if (options.softcap > 0) factor.mul_(capped.div(options.softcap).square_().neg_().add_(1));
  own.grad_hidden.masked_fill_(is_empty, 0).mul_(log_share.exp().unsqueeze(1));
  result.grad_hidden = vocabulary.shards.Sum(own.grad_hidden.addcmul_(rows, factor.unsqueeze(1)));
  return result;
}

}  // namespace cohort::kernels
