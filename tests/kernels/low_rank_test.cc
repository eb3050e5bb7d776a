#include "tests/kernels/fixture.h"

namespace cohort::kernels {
namespace {

class LowRankTest : public OpsTest {
 protected:
  struct Run {
    int first_output, outputs, module;
  };

  // With `gated`, the gradient comes from an activation's.
  void ExpectBackward(int tokens, int outputs, int rank, const std::vector<Run>& runs, bool gated) {
    SCOPED_TRACE(testing::Message() << tokens << " by " << outputs << " at rank " << rank);
    const int columns = ((runs.back().module + 1) * rank + 15) / 16 * 16;
    const Margins margins = {.after = columns + 8};
    const at::Tensor wide = Random({tokens, outputs}), low_rank = Random({tokens, columns});
    const at::Tensor b = wide.new_zeros({outputs, columns});
    const at::Tensor before = Random({outputs, rank}).to(at::kFloat), sums = Put(before);
    LowRankSite site = {.low_rank = CopyWithMargins(Put(low_rank), {8, 8}), .scale = 0.5};
    for (const auto& [first, count, module] : runs) {
      b.narrow(0, first, count).narrow(1, module * rank, rank).copy_(Random({count, rank}));
      site.runs.push_back({first, module * rank, sums.narrow(0, first, count)});
    }
    site.b = CopyWithMargins(Put(b), {.before = 24});

    at::Tensor grad;
    if (gated) {
      const at::Tensor upstream = Put(Random({tokens, outputs / 2}));
      grad = ops().GatedLowRankBackward(upstream, Put(wide), Activation::kGeluTanh, site, margins);
      const at::Tensor apart =
          ops().GatedActivationBackward(upstream, Put(wide), Activation::kGeluTanh);
      EXPECT_LT(RelativeError(grad, apart), 2 * Rounding());
    } else {
      grad = CopyWithMargins(Put(wide), margins);
      ops().LowRankBackward(grad, site, InMargins(grad, margins, columns));
    }
    EXPECT_LT(RelativeError(InMargins(grad, margins, columns), Double(grad).mm(b)), Rounding());
    const at::Tensor expected = Double(before);
    for (const auto& [first, count, module] : runs) {
      expected.narrow(0, first, count)
          .addmm_(Double(grad).narrow(1, first, count).t(), low_rank.narrow(1, module * rank, rank),
                  1, 0.5);
    }
    EXPECT_LT(RelativeError(sums, expected), 3e-6);
  }
};
COHORT_TEST_EACH_SUBJECT(LowRankTest, at::kFloat, at::kBFloat16);

TEST_P(LowRankTest, AnActivationLeavesItsProductInItsMargins) {
  for (const auto& [tokens, width, ranks] :
       {std::tuple(37, 808, 16), {3, 8, 3}, {16, 264, 32}, {5, 64, 40}, {5, 13, 8}, {1, 64, 4}}) {
    for (const Margins margins : {Margins{.before = 48}, {.after = 64}}) {
      const at::Tensor gate_up = Put(Random({tokens, 2 * width})), a = Random({48, width});
      a.slice(0, ranks).zero_();
      const at::Tensor gated =
          ops().GatedWithLowRank(gate_up, Activation::kSilu, Put(a), ranks, margins);
      EXPECT_TRUE(IncludingMargins(gated, margins).defined());
      EXPECT_LT(RelativeError(gated, ops().GatedActivation(gate_up, Activation::kSilu)),
                2 * Rounding());
      EXPECT_LT(RelativeError(InMargins(gated, margins, 48), Double(gated).mm(a.t())), Rounding());
    }
  }
}

TEST_P(LowRankTest, AGradientGivesBothOfItsProducts) {
  ExpectBackward(150, 1304, 16, {{0, 1096, 0}, {1096, 104, 1}, {1200, 104, 2}}, false);
  ExpectBackward(141, 568, 32, {{0, 568, 0}}, false);
  // A module in sections, one without an adapter, and a narrow one.
  ExpectBackward(9, 256, 6, {{0, 64, 0}, {64, 40, 0}, {248, 8, 1}}, false);
  for (const int rank : {7, 64}) ExpectBackward(20, 64, rank, {{0, 64, 0}}, false);
  ExpectBackward(20, 64, 8, {{0, 60, 0}, {60, 4, 1}}, false);
}

TEST_P(LowRankTest, AnActivationsGradientGivesThemOnItsWay) {
  ExpectBackward(150, 1104, 16, {{0, 552, 0}, {552, 552, 1}}, true);
  ExpectBackward(33, 592, 24, {{0, 296, 0}, {296, 296, 1}}, true);
  ExpectBackward(3, 128, 8, {{64, 64, 0}}, true);  // Only up_proj.
}

}  // namespace
}  // namespace cohort::kernels
