#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <numeric>

#include "tests/kernels/fixture.h"

namespace cohort::kernels {
namespace {

using RoutingTest = OpsTest;
COHORT_TEST_EACH_SUBJECT(RoutingTest, at::kFloat, at::kBFloat16);

void ExpectSortedByExpert(const Routing& routing, int experts) {
  const at::Tensor chosen = routing.chosen.cpu().flatten();
  const auto* const expert_of = chosen.const_data_ptr<int64_t>();
  std::vector<int64_t> pairs(chosen.numel());
  std::iota(pairs.begin(), pairs.end(), 0);
  std::ranges::stable_sort(pairs, {}, [&](int64_t pair) { return expert_of[pair]; });
  const at::Tensor expected = at::tensor(pairs);
  EXPECT_EQ(MaxError(routing.places.cpu().flatten().argsort(), expected), 0);
  EXPECT_EQ(MaxError(routing.places.flatten(), expected.argsort()), 0);
  EXPECT_EQ(MaxError(routing.tokens, expected.floor_divide(routing.chosen.size(1))), 0);
  EXPECT_EQ(MaxError(routing.ends, chosen.bincount({}, experts).cumsum(0)), 0);
}

TEST_P(RoutingTest, TokensTakeTheirLikeliestExpertsOrTheGivenOnes) {
  if (type() != at::kFloat) GTEST_SKIP() << "Logits are float32";
  for (const auto& [tokens, experts, count] :
       {std::tuple(1, 3, 1), {21, 128, 8}, {700, 5, 4}, {3, 70, 40}}) {
    // Low enough that an exponential without a shift would be 0.
    const at::Tensor logits = Double(Random({tokens, experts}, 3).sub(200).to(at::kFloat));
    const at::Tensor ranked = logits.argsort(/*dim=*/1, /*descending=*/true);
    for (const bool is_given : {false, true}) {
      for (const bool renormalize : {false, true}) {
        const at::Tensor chosen = ranked.narrow(1, is_given ? experts - count : 0, count);
        const at::ScalarType narrow = renormalize ? at::kByte : at::kShort;
        const at::Tensor both = Put(at::stack({chosen, chosen.mul(0)}, 1).to(narrow));
        const Routing routing = ops().Route(
            Put(logits),
            {count, renormalize, is_given ? both.select(1, 0) : at::Tensor(), both.select(1, 1)});
        EXPECT_EQ(MaxError(both.select(1, 1), chosen), 0);
        EXPECT_EQ(MaxError(routing.chosen, chosen), 0);
        const at::Tensor shares = logits.softmax(1).gather(1, chosen);
        EXPECT_LT(
            RelativeError(routing.shares, renormalize ? shares.div(shares.sum(1, true)) : shares),
            Rounding());
        ExpectSortedByExpert(routing, experts);
      }
    }
  }
}

TEST_P(RoutingTest, EqualOrBrokenLogitsStillGiveDifferentExperts) {
  for (const float logit : {0.F, -INFINITY, NAN, -NAN}) {
    const at::Tensor logits = Put(Random({2, 40}).to(at::kFloat).fill_(logit));
    const Routing routing = ops().Route(logits, {6, /*renormalize=*/true});
    EXPECT_GT(std::get<0>(routing.chosen.cpu().sort(1)).diff().min().item<int64_t>(), 0);
    ExpectSortedByExpert(routing, 40);
  }
}

TEST_P(RoutingTest, TheLogitsGradientMatchesAutograd) {
  for (const auto& [experts, count, inner] : {std::tuple(300, 10, 264), {5, 2, 7}}) {
    for (const bool renormalize : {false, true}) {
      const at::Tensor logits = Double(Random({6, experts}).to(at::kFloat)).requires_grad_();
      const at::Tensor given = Put(logits.to(at::kFloat)), scales = Random({6, count});
      const Routing routing = ops().Route(given, {count, renormalize});
      const at::Tensor gate_up = Random({6 * count, 2 * inner}), grad = Random({6 * count, inner});
      at::Tensor shares = logits.softmax(1).gather(1, routing.chosen.cpu());
      if (renormalize) shares = shares.div(shares.sum(1, true));
      const at::Tensor gated = at::silu(gate_up.slice(1, 0, inner)).mul(gate_up.slice(1, inner));
      gated.mul(grad).sum(1).take(routing.places.cpu()).mul(shares).mul(scales).sum().backward();
      const at::Tensor actual =
          ops().RouteBackward({Put(gate_up), Activation::kSilu, Put(grad)}, given, routing,
                              routing.shares.mul(Put(scales)), renormalize);
      // The twin rounds the activation, and its product with the gradient.
      EXPECT_LT(RelativeError(actual, logits.grad()), 3 * Rounding());
    }
  }
}

TEST_P(RoutingTest, ATokensRowsAreAddedBeforeRounding) {
  for (const int width : {2056, 13}) {
    const at::Tensor x = Random({35, width}), weights = Random({5, 7}).to(at::kFloat);
    const at::Tensor places = Keys(35).argsort().view({5, 7});
    const at::Tensor rows = x.index({places});
    EXPECT_LT(RelativeError(ops().CollectPairs(Put(x), Put(places), Put(weights)),
                            rows.mul(weights.unsqueeze(2)).sum(1)),
              Rounding());
  }
}

}  // namespace
}  // namespace cohort::kernels
