#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>

#include "learner/rank/loss.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

TEST(Loss, StaysFiniteAtALogRatioOf200) {
  const at::Tensor high = at::tensor({0.0, 0.0, -200.0, -200.0}, at::kDouble);
  const at::Tensor low = high.flip(0);
  const at::Tensor ones = at::full({4}, 1.0, at::kDouble);
  LossOptions options = {.epsilon = 0.2,
                         .epsilon_high = 0.2,
                         .importance_cap = 2,
                         .sapo_temperature_pos = 1,
                         .sapo_temperature_neg = 1.05,
                         .beta = 0.1};
  for (const LossType& type : kLossTypes) {
    for (const RatioBaseline baseline : {RatioBaseline::kSampler, RatioBaseline::kLearner}) {
      for (const RatioLevel level : {RatioLevel::kToken, RatioLevel::kSequence}) {
        options.bound = type.bound;
        options.baseline = baseline;
        options.level = level;
        const TokenLoss loss = ComputeLoss(
            options, {high, low, low.mul(2), low, at::tensor({1.0, -1.0, 1.0, -1.0}, at::kDouble),
                      ones, at::tensor({0, 1, 2, 3}, at::kLong), ones});
        // The gradient goes on in float32, and its square must be finite there too.
        EXPECT_TRUE(loss.gradient.to(at::kFloat).square().isfinite().all().item<bool>())
            << type.name;
        EXPECT_TRUE(loss.loss.to(at::kFloat).isfinite().all().item<bool>()) << type.name;
      }
    }
  }
}

}  // namespace
}  // namespace cohort
