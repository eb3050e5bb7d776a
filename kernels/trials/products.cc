#include <ATen/ops/randint.h>
#include <ATen/ops/tensor.h>

#include "kernels/trials/trial.h"

namespace cohort::kernels {

Results Trial::Dequantization() {
  Results results;
  for (const int bits : {4, 8}) {
    const QuantizedMatrix matrix = RandomQuantized(3, shapes_.hidden, bits);
    ops_.Dequantize(matrix,
                    results.emplace_back(CopyWithMargins(Random({3, shapes_.hidden}), kMargins)));
  }
  return results;
}

Results Trial::QuantizedProducts() {
  const at::Tensor x = Random({kProductRows, shapes_.hidden});
  Results results;
  for (const int bits : {4, 8}) {
    const at::Tensor sum = CopyWithMargins(Random({kProductRows, kProductOutputs}), kMargins);
    ops_.AddQuantizedProduct(x, RandomQuantized(kProductOutputs, shapes_.hidden, bits), sum);
    results.push_back(sum);
  }
  return results;
}

Results Trial::RowAdapters() {
  FactorTable table;
  for (const int ranks : {3, 70})
    table.factors.push_back({Random({ranks, shapes_.hidden}), Random({kProductOutputs, ranks})});
  table.addresses = FactorAddresses(table.factors).to(device_);
  const at::Tensor adapters = at::tensor({1, 1, 1, 0, -1, 0, 0, 0, 0}, at::kInt).to(device_);
  return {ops_.LowRankByRow(Random({9, shapes_.hidden}), table, adapters, kProductOutputs)};
}

Results Trial::ExpertProducts() {
  const at::Tensor ends = at::tensor({2, 2, kProductRows}, at::kInt).to(device_);
  const at::Tensor picked = Counting(kProductRows, 5).remainder(kProductRows);
  constexpr int kOutputs = 64;
  const int rows = 3 * kOutputs, inputs = shapes_.expert_inner;
  std::vector<Experts> formats = {{3, Random({rows, inputs})}};
  for (const int bits : {4, 8}) {
    if (shapes_.quantized) formats.push_back({3, {}, RandomQuantized(rows, inputs, bits)});
  }
  Results results;
  for (const Experts& experts : formats) {
    for (const ExpertPass pass :
         {ExpertPass::kDecode, ExpertPass::kForward, ExpertPass::kBackward}) {
      const int width = pass == ExpertPass::kBackward ? kOutputs : inputs;
      results.push_back(
          ops_.ExpertProduct(Random({kProductRows, width}), experts, ends, pass, picked));
    }
  }
  return results;
}

Results Trial::Routes() {
  const at::Tensor logits = Floats({kProductRows, 40});
  const at::Tensor record = logits.new_zeros({kProductRows, 2, 3}, at::kByte);
  const Routing routing = ops_.Route(logits, {.count = 3, .record = record.select(1, 1)});
  const Routing again = ops_.Route(logits.neg(), {3, true, record.select(1, 1)});
  const at::Tensor rows = Random({3 * kProductRows, shapes_.hidden});
  return {routing.chosen, routing.shares, routing.tokens,
          routing.ends,   again.shares,   ops_.CollectPairs(rows, routing.places, routing.shares)};
}

Results Trial::RouteGradient() {
  const at::Tensor logits = Floats({kTokens, 40});
  const PairInputs pairs = {Random({3 * kTokens, 2 * shapes_.expert_inner}), activation(),
                            Random({3 * kTokens, shapes_.expert_inner})};
  Results results;
  for (const bool renormalize : {false, true}) {
    const Routing routing = ops_.Route(logits, {3, renormalize});
    results.push_back(ops_.RouteBackward(pairs, logits, routing, routing.shares, renormalize));
  }
  return results;
}

Results Trial::LowRankProducts() {
  const int rank = shapes_.rank, inner = shapes_.inner, ranks = (2 * rank + 15) / 16 * 16;
  const Margins margins = {.after = ranks};
  const at::Tensor gate_up = Random({kProductRows, 2 * inner});
  const at::Tensor gated =
      ops_.GatedWithLowRank(gate_up, activation(), Random({rank, inner}), rank, margins);
  Results results = {gated, InMargins(gated, margins, rank)};
  LowRankSite site = {Random({kProductRows, ranks}), gate_up.new_zeros({2 * inner, ranks}), {}, 2};
  for (const int i : {0, 1}) {
    site.b.narrow(0, i * inner, inner).narrow(1, i * rank, rank).copy_(Random({inner, rank}));
    site.runs.push_back({i * inner, i * rank, results.emplace_back(Floats({inner, rank}))});
  }
  const at::Tensor grad = ops_.GatedLowRankBackward(Random({kProductRows, inner}), gate_up,
                                                    activation(), site, margins);
  ops_.LowRankBackward(gate_up, site, results.emplace_back(Random({kProductRows, ranks})));
  results.insert(results.end(), {grad, InMargins(grad, margins, ranks)});
  return results;
}

Results Trial::GradientProduct() {
  const at::Tensor sum = Floats({16, shapes_.hidden});
  const at::Tensor low_rank = Random({kTokens, 16});
  AddMatmulFloat(sum, low_rank.t(), CopyWithMargins(Random({kTokens, shapes_.hidden}), kMargins),
                 0.5);
  return {sum};
}

QuantizedMatrix Trial::RandomQuantized(int rows, int columns, int bits) {
  constexpr int kGroup = 64;
  const at::Tensor codes = at::randint(256, {rows, columns * bits / 8}, generator_, at::kByte);
  return {codes.to(device_), Floats({rows, (columns + kGroup - 1) / kGroup}), Floats({1 << bits}),
          kGroup};
}

}  // namespace cohort::kernels
