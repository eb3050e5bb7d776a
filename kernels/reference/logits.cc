#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>
#include <cmath>

#include "kernels/draws.h"
#include "kernels/ops.h"
#include "kernels/reference/scores.h"

namespace cohort::kernels {
namespace {

using reference::Capped;
using reference::GumbelNoise;
using reference::Scores;

// Leaves the ids that may be drawn. Ids with equal scores stay or go together. top_k and top_p are
// [rows, 1].
at::Tensor Narrow(const at::Tensor& scores, const at::Tensor& top_k, const at::Tensor& top_p) {
  const int64_t vocabulary = scores.size(1);
  at::Tensor sorted = std::get<0>(scores.sort(1, /*descending=*/true));
  const at::Tensor kept =
      top_k.masked_fill(top_k.eq(0), vocabulary).clamp_max(vocabulary).to(at::kLong);
  sorted = sorted.masked_fill(sorted.lt(sorted.gather(1, kept.sub(1))), -INFINITY);
  const at::Tensor mass = sorted.softmax(1, at::kDouble);
  const at::Tensor past_top_p = mass.cumsum(1).sub(mass).ge(top_p).logical_and(top_p.lt(1));
  const at::Tensor is_outside = past_top_p.logical_or(sorted.eq(-INFINITY));
  const at::Tensor lowest = sorted.masked_fill(is_outside, INFINITY).amin(1, /*keepdim=*/true);
  return scores.masked_fill(scores.lt(lowest), -INFINITY);
}

// Returns [rows, 1].
at::Tensor Draw(const at::Tensor& scores, const at::Tensor& keys) {
  const int64_t blocks = (scores.size(1) + kSampleBlock - 1) / kSampleBlock;
  const at::Tensor padded =
      at::constant_pad_nd(scores, {0, blocks * kSampleBlock - scores.size(1)}, -INFINITY);
  const at::Tensor block =
      padded.unflatten(1, {blocks, kSampleBlock})
          .logsumexp(2)
          .add(GumbelNoise(keys, kBlockNoise, at::arange(blocks, keys.options())))
          .argmax(1, /*keepdim=*/true);
  const at::Tensor ids = block.mul(kSampleBlock).add(at::arange(kSampleBlock, keys.options()));
  const at::Tensor noisy = padded.gather(1, ids).add(GumbelNoise(keys, kTokenNoise, ids));
  return ids.gather(1, noisy.argmax(1, /*keepdim=*/true));
}

}  // namespace

Samples Ops::Sample(const at::Tensor& logits, const at::Tensor& keys,
                    const SamplingOptions& options) const {
  const std::vector<at::Tensor> columns = options.rows.chunk(3, 1);
  const at::Tensor is_greedy = columns[0].eq(0);
  const at::Tensor scores =
      Scores(Capped(logits, options.softcap), columns[0].masked_fill(is_greedy, 1), options.banned);
  const at::Tensor drawn =
      Draw(Narrow(scores, columns[1], columns[2]), keys).clamp_max(scores.size(1) - 1);
  const at::Tensor tokens = scores.argmax(1, /*keepdim=*/true).where(is_greedy, drawn);
  const at::Tensor logprobs = scores.log_softmax(1).gather(1, tokens).squeeze(1);
  const at::Tensor is_broken =
      logits.lt(INFINITY).all(1).logical_and(logprobs.isfinite()).logical_not();
  return {.tokens = tokens.squeeze(1).masked_fill(is_broken, -1),
          .logprobs = logprobs.masked_fill(is_broken, NAN)};
}

TokenLogProbs Ops::FusedLogProbs(const at::Tensor& hidden, const Matrix& weight,
                                 const at::Tensor& targets, const LogitOptions& options,
                                 bool with_grad) const {
  const int64_t tokens = hidden.size(0);
  TokenLogProbs result = {.logprobs = hidden.new_empty({tokens}, at::kFloat),
                          .entropy = hidden.new_empty({tokens}, at::kFloat)};
  if (with_grad) result.grad_hidden = hidden.new_empty(hidden.sizes());

  // A CPU's product has no float32 result for bfloat16.
  const at::ScalarType type = hidden.is_cpu() ? at::kFloat : hidden.scalar_type();
  const at::Tensor layer = ValuesOf(weight, type).to(type);
  const int64_t chunk = LogitChunkRows(layer.size(0), 6 * sizeof(float), hidden.device());
  for (int64_t begin = 0; begin < tokens; begin += chunk) {
    const auto rows = [&](const at::Tensor& all) { return all.slice(0, begin, begin + chunk); };
    const at::Tensor ids = rows(targets).unsqueeze(1);
    at::Tensor capped = hidden.new_empty({ids.size(0), layer.size(0)}, at::kFloat);
    Product(rows(hidden).to(type), layer, capped, {});
    capped = Capped(capped, options.softcap);
    const at::Tensor logprobs = Scores(capped, options.temperature, options.banned).log_softmax(1);
    const at::Tensor probabilities = logprobs.exp();
    rows(result.logprobs).copy_(logprobs.gather(1, ids).squeeze(1));
    rows(result.entropy).copy_(probabilities.xlogy(probabilities).sum(1).neg());
    if (!with_grad) continue;

    const at::Tensor& grad = probabilities.neg_();
    grad.scatter_(1, ids, grad.gather(1, ids).add(1)).div_(options.temperature);
    if (options.softcap > 0) grad.mul_(capped.div_(options.softcap).square_().neg_().add_(1));
    // A CPU's float32 product loses the many small terms of a sum over the vocabulary.
    rows(result.grad_hidden)
        .copy_(layer.is_cpu() ? grad.to(at::kDouble).mm(layer.to(at::kDouble))
                              : MatmulFloat(grad.to(layer.scalar_type()), layer));
  }
  return result;
}

}  // namespace cohort::kernels
