#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "learner/rank/loss.h"
#include "model/decoder/linear.h"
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

// Merged into a bfloat16 weight of 0.02, a change of 2e-5 would round away.
TEST(Adapter, ASmallChangeReachesTheOutputAndNeverTheBaseWeights) {
  const ModelConfig config{.hidden_size = 8,
                           .intermediate_size = 8,
                           .num_heads = 1,
                           .num_kv_heads = 1,
                           .head_dim = 8,
                           .layers = {{}}};
  AdapterWeights adapter(config, {.rank = 1, .alpha = 1, .targets = {"down_proj"}}, at::kBFloat16);
  const Linear linear{0, kDown, at::full({8, 8}, 0.02, at::kBFloat16)};
  const at::Tensor base = linear.weight.clone();
  ASSERT_TRUE(base.add(2e-5).equal(base));
  const at::Tensor flat = at::zeros({adapter.layout().size()});
  const AdapterLayout::Module& module = adapter.layout().modules()[0];
  adapter.layout().A(flat, module).select(1, 0).fill_(1);
  adapter.layout().B(flat, module).fill_(2e-5);
  for (int sync = 0; sync < 1000; ++sync) adapter.Load(flat);

  Linear::Saved saved;
  const at::Tensor x =
      at::tensor({1, -1, 0, 0, 0, 0, 0, 0}, at::kInt).to(at::kBFloat16).unsqueeze(0);
  EXPECT_NEAR(linear.Forward(x, {&adapter}, saved)[0][0].item<float>(), 2e-5, 2e-7);
  EXPECT_TRUE(linear.weight.equal(base));
}

}  // namespace
}  // namespace cohort
