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
  v1::JobSpec spec;
  spec.set_beta(0.1);
  spec.set_epsilon(0.2);
  spec.set_epsilon_high(0.2);
  spec.set_importance_cap(2);
  spec.set_sapo_temperature_pos(1);
  spec.set_sapo_temperature_neg(1.05);
  for (const char* type : {"dapo", "cispo", "sapo"}) {
    for (const char* baseline : {"sampler", "learner"}) {
      for (const char* level : {"token", "sequence"}) {
        spec.set_loss_type(type);
        spec.set_ratio_baseline(baseline);
        spec.set_importance_sampling_level(level);
        const TokenLoss loss = ComputeLoss(
            spec, {high, low, low.mul(2), low, at::tensor({1.0, -1.0, 1.0, -1.0}, at::kDouble),
                   ones, at::tensor({0, 1, 2, 3}, at::kLong), ones});
        // The gradient goes on in float32, and its square must be finite there too.
        EXPECT_TRUE(loss.gradient.to(at::kFloat).square().isfinite().all().item<bool>()) << type;
        EXPECT_TRUE(loss.loss.to(at::kFloat).isfinite().all().item<bool>()) << type;
      }
    }
  }
}

}  // namespace
}  // namespace cohort
