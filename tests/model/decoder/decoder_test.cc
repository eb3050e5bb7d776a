#include "model/decoder/decoder.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "tests/support/testing.h"

namespace cohort {
namespace {

using Role = Decoder::Role;

const ModelConfig kConfig = {.vocab_size = 50,
                             .hidden_size = 32,
                             .intermediate_size = 48,
                             .num_heads = 2,
                             .num_kv_heads = 1,
                             .head_dim = 8,
                             .layers = {{}, {}},
                             .ropes = {{{1, 0.3, 0.1, 0.01}, {0, 0, 0, 0}}},
                             .norm_epsilon = 1e-6,
                             .attention_scale = 0.3,
                             .tied_embeddings = true};
constexpr int kDown = 3;  // The site of the first layer's down_proj. A layer has four.
const LoraConfig kLora = {.rank = 3, .alpha = 5};

at::Tensor Normal(at::IntArrayRef sizes, uint64_t seed) {
  return at::randn(sizes, at::detail::createCPUGenerator(seed));
}

Decoder NewDecoder(const AdapterRoom& room) {
  WeightSource weights = WeightSource::Random(at::kFloat);
  return Decoder::Load(kConfig, room, weights).value();
}

at::Tensor RandomAdapter(uint64_t seed) {
  return Normal({AdapterLayout(kConfig, kLora).size()}, seed).mul(0.1);
}

DecoderInput InputFor(const AdapterWeights& adapter) {
  const kernels::Segment segments[] = {{0, 4}, {4, 3, 0, 4}};
  return {.tokens = at::arange(7, at::kLong),
          .positions = at::arange(7, at::kLong).unsqueeze(1),
          .packed = kernels::PlanPackedAttention(segments, at::kCPU),
          .lora = {&adapter}};
}

at::Tensor GradientOf(const Decoder& decoder, const DecoderInput& input, const at::Tensor& grad,
                      Decoder::Tape tape = {}) {
  decoder.Forward(input, &tape);
  const at::Tensor gradient = at::zeros({input.lora.weights->layout().size()});
  decoder.Backward(input, std::move(tape), grad, gradient);
  return gradient;
}

double Difference(const at::Tensor& actual, const at::Tensor& expected) {
  return actual.sub(expected).abs().max().div(expected.abs().max()).item<double>();
}

TEST(AdapterRoom, AdaptersInItGiveWhatSeparateOnesDoAndLeaveEachOtherAlone) {
  const Decoder plain = NewDecoder({});
  AdapterWeights old_apart = plain.NewAdapter(kLora, Role::kSampler);
  AdapterWeights new_apart = plain.NewAdapter(kLora, Role::kLearner);
  old_apart.Load(RandomAdapter(1));
  new_apart.Load(RandomAdapter(2));
  const at::Tensor old_hidden = plain.Forward(InputFor(old_apart));
  const at::Tensor new_hidden = plain.Forward(InputFor(new_apart));
  ASSERT_GT(Difference(old_hidden, new_hidden), 0.1);
  const at::Tensor grad = Normal(new_hidden.sizes(), 3);

  for (const bool sampler_has_room : {false, true}) {
    const Decoder roomy = NewDecoder(AdapterRoom::For(kConfig, kLora, true, sampler_has_room));
    AdapterWeights learner = roomy.NewAdapter(kLora, Role::kLearner);
    learner.Load(RandomAdapter(2));
    AdapterWeights sampler = roomy.NewAdapter(kLora, Role::kSampler);
    sampler.Load(RandomAdapter(1));
    roomy.NewAdapter(kLora, Role::kLearner).Load(RandomAdapter(4));  // Its place is taken.
    EXPECT_GT(learner.factors(kDown).forward.margins.total(), 0);
    EXPECT_EQ(sampler.factors(kDown).forward.margins.total() > 0, sampler_has_room);

    EXPECT_LT(Difference(roomy.Forward(InputFor(sampler)), old_hidden), 1e-5);
    EXPECT_LT(Difference(roomy.Forward(InputFor(learner)), new_hidden), 1e-5);
    EXPECT_LT(Difference(GradientOf(roomy, InputFor(learner), grad),
                         GradientOf(plain, InputFor(new_apart), grad)),
              1e-5);
  }
}

TEST(Decoder, LayersThatAreRecomputedOrOffloadedGiveTheSameGradient) {
  const Decoder decoder = NewDecoder({});
  AdapterWeights adapter = decoder.NewAdapter(kLora, Role::kLearner);
  adapter.Load(RandomAdapter(1));
  const at::Tensor grad = Normal({7, 32}, 2);
  const at::Tensor kept = GradientOf(decoder, InputFor(adapter), grad);
  for (int layers = 1; layers <= std::ssize(kConfig.layers); ++layers) {
    for (const bool offload : {false, true})
      EXPECT_TRUE(GradientOf(decoder, InputFor(adapter), grad, {layers, offload}).equal(kept));
  }
}

TEST(AdapterRoom, ASamplerInTurnReadsTheLearnersAdapterAndNeverWritesIt) {
  const Decoder decoder = NewDecoder(AdapterRoom::For(kConfig, kLora, true, false));
  AdapterWeights learner = decoder.NewAdapter(kLora, Role::kLearner);
  learner.Load(RandomAdapter(2));
  const at::Tensor expected = decoder.Forward(InputFor(learner));
  AdapterWeights sampler = decoder.NewAdapter(kLora, Role::kSamplerInTurn);
  sampler.Load(RandomAdapter(1));  // An older version, arriving late.
  EXPECT_TRUE(decoder.Forward(InputFor(sampler)).equal(expected));
  EXPECT_TRUE(decoder.Forward(InputFor(learner)).equal(expected));
}

TEST(AdapterRoom, TheNextJobsAdapterFindsNothingOfTheLast) {
  const Decoder decoder = NewDecoder(AdapterRoom::For(kConfig, kLora, true, false));
  decoder.NewAdapter(kLora, Role::kLearner).Load(RandomAdapter(1));
  const AdapterWeights next = decoder.NewAdapter({.rank = 2, .alpha = 2}, Role::kLearner);
  EXPECT_GT(next.factors(kDown).forward.margins.total(), 0);
  DecoderInput base = InputFor(next);
  base.lora = {};
  EXPECT_LT(Difference(decoder.Forward(InputFor(next)), decoder.Forward(base)), 1e-6);
}

// Merged into a bfloat16 weight of 0.02, a change of 2e-5 would round away.
TEST(Linear, ASmallChangeReachesTheOutputAndNeverTheBaseWeights) {
  AdapterWeights adapter(kConfig, {.rank = 1, .alpha = 1, .targets = {"down_proj"}}, at::kBFloat16);
  const at::Tensor weight = at::full({32, 48}, 0.02, at::kBFloat16);
  const Linear linear(kDown, BaseMatrix(weight));
  const at::Tensor base = weight.clone();
  ASSERT_TRUE(base.add(2e-5).equal(base));
  const at::Tensor flat = at::zeros({adapter.layout().size()});
  const AdapterLayout::Module& module = adapter.layout().modules()[0];
  adapter.layout().A(flat, module).select(1, 0).fill_(1);
  adapter.layout().B(flat, module).fill_(2e-5);
  for (int sync = 0; sync < 1000; ++sync) adapter.Load(flat);

  Linear::Saved saved;
  const at::Tensor x = at::zeros({1, 48}, at::kBFloat16);
  x[0][0].fill_(1);
  x[0][1].fill_(-1);
  EXPECT_NEAR(linear.Forward(x, {&adapter}, saved)[0][0].item<float>(), 2e-5, 2e-7);
  EXPECT_TRUE(weight.equal(base));
}

// Qwen2.5's biases reach into the tens, where bfloat16's steps are 1/16 and more. Rounding may hide
// the term in any one output, but must not take it from their mean.
TEST(Linear, ALargeBiasDoesNotRoundTheAdaptersTermAway) {
  constexpr double kTerm = 0.004;
  const LoraConfig lora = {.rank = 1, .alpha = 1, .targets = {"down_proj"}};
  for (const bool folded : {false, true}) {
    const AdapterRoom room = AdapterRoom::For(kConfig, lora, false, true);
    const at::Tensor matrix = Normal({32, 48 + room.After(kDown)}, 1).mul(0.1).to(at::kBFloat16);
    AdapterSlot slot = {.room = room};
    if (folded) slot.matrices.assign(8, matrix);
    AdapterWeights adapter(kConfig, lora, at::kBFloat16, slot);
    const Linear linear(4 + kDown, BaseMatrix(matrix.narrow(1, 0, 48)),
                        at::full({32}, 12, at::kBFloat16));
    const at::Tensor flat = at::zeros({adapter.layout().size()});
    const at::Tensor x = Normal({4000, 48}, 2).to(at::kBFloat16);
    x.select(1, 0).fill_(1);
    const auto mean_output = [&] {
      adapter.Load(flat);
      Linear::Saved saved;
      const at::Tensor input = kernels::CopyWithMargins(x, linear.InputMargins({&adapter}));
      return linear.Forward(input, {&adapter}, saved).mean(at::kDouble).item<double>();
    };
    const double before = mean_output();
    const AdapterLayout::Module& module = adapter.layout().modules()[1];
    adapter.layout().A(flat, module).select(1, 0).fill_(1);
    adapter.layout().B(flat, module).fill_(kTerm);
    EXPECT_NEAR(mean_output() - before, kTerm, kTerm / 10) << folded;
  }
}

}  // namespace
}  // namespace cohort
