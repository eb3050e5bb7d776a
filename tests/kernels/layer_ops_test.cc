#include "kernels/layer_ops.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/rms_norm.h>

#include <numbers>

#include "runtime/base/random.h"
#include "tests/kernels/fixture.h"

namespace cohort::kernels {
namespace {

using LayerOpsTest = OpsTest;
COHORT_TEST_EACH_SUBJECT(LayerOpsTest, at::kFloat, at::kBFloat16);

constexpr float kEpsilon = 1e-2;  // Large enough that leaving it out would show.

at::Tensor NormFormula(const at::Tensor& x, const at::Tensor& weight, float offset) {
  return weight.defined() ? at::rms_norm(x, {x.size(-1)}, weight.add(offset), kEpsilon) : x;
}

TEST_P(LayerOpsTest, NormAndItsGradientMatchAutograd) {
  for (const int width : {1, 37, 576, 4104, 9001, 16400}) {
    for (const bool has_residual : {false, true}) {
      SCOPED_TRACE(testing::Message() << "width " << width << ", residual " << has_residual);
      const at::Tensor x = Random({3, width}, 0.2), weight = Random({width});
      const at::Tensor residual = has_residual ? Random({3, width}, 0.2) : at::Tensor();
      const at::Tensor grad = Random({3, width});
      const at::Tensor grad_sum = has_residual ? Random({3, width}) : at::Tensor();
      const Norm norm = {Put(weight), kEpsilon, has_residual ? 1.f : 0.f};

      const at::Tensor sum = Double(Put(has_residual ? x.add(residual) : x)).requires_grad_();
      const at::Tensor normed = NormFormula(sum, weight, norm.offset);
      normed.backward(grad);
      if (has_residual) sum.backward(grad_sum);

      const at::Tensor input = Put(x);
      const NormOutput output = ops().AddRmsNorm(input, Put(residual), norm);
      EXPECT_EQ(MaxError(input, x), 0);
      EXPECT_EQ(MaxError(output.sum, sum), 0);
      EXPECT_LT(RelativeError(output.normed, normed), Rounding());
      EXPECT_LT(RelativeError(ops().AddRmsNormBackward(Put(grad), Put(grad_sum), output.sum, norm),
                              sum.grad()),
                Rounding());
    }
  }
}

TEST_P(LayerOpsTest, RotationAndItsGradientMatchAutograd) {
  constexpr int kTokens = 5, kHeads = 6, kKvHeads = 2;
  for (const int dim : {6, 16, 64, 80, 128, 256, 70, 72}) {
    for (const bool has_norms : {false, true}) {
      SCOPED_TRACE(testing::Message() << "head_dim " << dim << ", norms " << has_norms);
      const at::Tensor joined = Random({kTokens, (kHeads + 2 * kKvHeads) * dim}).requires_grad_();
      const at::Tensor angles = Random({kTokens, dim / 2}, 3);
      const at::Tensor q_weight = has_norms ? Random({dim}) : at::Tensor();
      const at::Tensor k_weight = has_norms ? Random({dim}) : at::Tensor();

      const auto rotate = [&](const at::Tensor& x) {  // As transformers writes it.
        const at::Tensor both = at::cat({angles, angles}, 1).unsqueeze(1);
        const at::Tensor turned = at::cat({x.slice(2, dim / 2).neg(), x.slice(2, 0, dim / 2)}, 2);
        return x.mul(both.cos()).add(turned.mul(both.sin()));
      };
      const auto parts =
          joined.view({kTokens, -1, dim}).split_with_sizes({kHeads, kKvHeads, kKvHeads}, 1);
      const Qkv expected = {rotate(NormFormula(parts[0], q_weight, 1)),
                            rotate(NormFormula(parts[1], k_weight, 0)), parts[2]};
      const Qkv grad = {Random(expected.q.sizes()), Random(expected.k.sizes()),
                        Random(expected.v.sizes())};
      at::cat({expected.q, expected.k, expected.v}, 1)
          .backward(at::cat({grad.q, grad.k, grad.v}, 1));

      const HeadLayout layout = {
          kHeads, kKvHeads, dim, {Put(q_weight), kEpsilon, 1}, {Put(k_weight), kEpsilon, 0}};
      const Rotary rotary = {Put(angles.cos().to(at::kFloat)), Put(angles.sin().to(at::kFloat))};
      const Qkv actual = ops().SplitAndRotate(Put(joined), layout, rotary, nullptr, {});
      EXPECT_LT(RelativeError(actual.q, expected.q), Rounding());
      EXPECT_LT(RelativeError(actual.k, expected.k), Rounding());
      EXPECT_EQ(MaxError(actual.v, expected.v), 0);
      EXPECT_TRUE(actual.q.is_contiguous() && actual.k.is_contiguous() && actual.v.is_contiguous());
      const at::Tensor grad_joined =
          ops().SplitAndRotateBackward({Put(grad.q), Put(grad.k), Put(grad.v)},
                                       has_norms ? Put(joined) : at::Tensor(), layout, rotary);
      EXPECT_LT(RelativeError(grad_joined, joined.grad()), Rounding());
    }
  }
}

TEST_P(LayerOpsTest, RotationWritesItsCacheSlotsAndNoOthers) {
  const std::vector<int64_t> slots = {95, 0, 33, 64};
  for (const int dim : {10, 32}) {
    const at::Tensor keys = Random({3, 2, kPageTokens, dim}), values = Random(keys.sizes());
    const KvPages cache = {Put(keys), Put(values)};
    const at::Tensor angles = Random({4, dim / 2}).to(at::kFloat);
    const Qkv qkv = ops().SplitAndRotate(Put(Random({4, 8 * dim})), {4, 2, dim},
                                         {Put(angles.cos()), Put(angles.sin())}, &cache,
                                         Put(at::tensor(slots)));
    for (int t = 0; t < slots.size(); ++t) {
      keys[slots[t] / kPageTokens].select(1, slots[t] % kPageTokens).copy_(qkv.k[t]);
      values[slots[t] / kPageTokens].select(1, slots[t] % kPageTokens).copy_(qkv.v[t]);
    }
    EXPECT_EQ(MaxError(cache.keys, keys), 0);
    EXPECT_EQ(MaxError(cache.values, values), 0);
  }
}

TEST_P(LayerOpsTest, GatedActivationAndItsGradientMatchAutograd) {
  for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
    for (const auto& [width, deviation] : {std::pair{1, 1}, {37, 2}, {1544, 2}, {64, 100}}) {
      SCOPED_TRACE(width);
      const at::Tensor gate_up = Random({7, 2 * width}, deviation).requires_grad_();
      const at::Tensor grad = Random({7, width});
      const at::Tensor x = gate_up.slice(1, 0, width);
      const at::Tensor inner = x.add(x.pow(3), 0.044715).mul(std::sqrt(2 / std::numbers::pi));
      const at::Tensor gate =
          activation == Activation::kSilu ? x.sigmoid() : inner.tanh().add(1).div(2);
      const at::Tensor expected = x.mul(gate).mul(gate_up.slice(1, width));
      expected.backward(grad);
      EXPECT_LT(RelativeError(ops().GatedActivation(Put(gate_up), activation), expected),
                Rounding());
      EXPECT_LT(RelativeError(ops().GatedActivationBackward(Put(grad), Put(gate_up), activation),
                              gate_up.grad()),
                Rounding());
    }
  }
}

TEST_P(LayerOpsTest, DropoutMaskDependsOnKeySaltAndColumnAlone) {
  constexpr uint64_t kSalt = 0xF00000000000000D;
  for (const int width : {3, 67, 200}) {
    const at::Tensor x = Random({5, width}), keys = Keys(5), expected = x.div(0.75);
    for (int t = 0; t < 5; ++t) {
      for (int i = 0; i < width; ++i) {
        const uint64_t draw = Derive(Derive(keys[t].item<int64_t>(), kSalt), i / 4);
        if ((draw >> i % 4 * 16 & 0xFFFF) < 0x4000) expected[t][i].zero_();
      }
    }
    EXPECT_LT(RelativeError(ops().Dropout(Put(x), Put(keys), kSalt, 0.25), expected), Rounding());
  }
}

TEST_P(LayerOpsTest, DropoutMasksHaveTheRateAndAreIndependent) {
  const at::Tensor ones = Put(Random({40, 1000}).fill_(1)), keys = Put(Keys(40));
  const at::Tensor first = ops().Dropout(ones, keys, 1, 0.3).eq(0);
  const at::Tensor second = ops().Dropout(ones, keys, 2, 0.3).eq(0);
  const auto share = [](const at::Tensor& mask) { return Double(mask).mean().item<double>(); };
  EXPECT_NEAR(share(first), 0.3, 0.01);
  EXPECT_NEAR(share(first.logical_and(second)), 0.09, 0.006);
  EXPECT_NEAR(share(first.logical_and(first.roll(1, 0))), 0.09, 0.006);
  EXPECT_NEAR(share(first.logical_and(first.roll(1, 1))), 0.09, 0.006);
  EXPECT_EQ(MaxError(ops().Dropout(ones, keys, 1, 0), ones), 0);
}

TEST_P(LayerOpsTest, NoTokensGiveEmptyResults) {
  const at::Tensor none = Put(Random({0, 16}));
  const Norm norm = {Put(Random({16})), kEpsilon};
  const at::Tensor angles = Put(Random({0, 2}).to(at::kFloat));
  EXPECT_EQ(ops().AddRmsNorm(none, none, norm).normed.sizes(), none.sizes());
  EXPECT_EQ(ops().AddRmsNormBackward(none, none, none, norm).sizes(), none.sizes());
  EXPECT_EQ(ops().SplitAndRotate(none, {2, 1, 4}, {angles, angles}, nullptr, {}).q.size(1), 2);
  EXPECT_EQ(ops().GatedActivation(none, Activation::kSilu).size(1), 8);
  EXPECT_EQ(ops().Dropout(none, Put(Keys(0)), 0, 0.5).sizes(), none.sizes());
}

TEST_P(LayerOpsTest, MarginsChangeNoValueAndCanBeIncluded) {
  for (const Margins margins : {Margins{64, 0}, {0, 16}, {3, 2}}) {
    const auto expect_same = [&](const at::Tensor& with, const at::Tensor& without) {
      EXPECT_LT(RelativeError(with, without), Rounding());
      EXPECT_EQ(IncludingMargins(with, margins).size(1), without.size(1) + margins.total());
      EXPECT_FALSE(IncludingMargins(without, margins).defined());
    };
    const at::Tensor x = Put(Random({5, 128})), y = Put(Random({5, 128}));
    const Norm norm = {Put(Random({128})), kEpsilon};
    expect_same(ops().AddRmsNorm(x, y, norm, margins).normed, ops().AddRmsNorm(x, y, norm).normed);
    expect_same(ops().AddRmsNormBackward(CopyWithMargins(x, {8, 8}), CopyWithMargins(y, {0, 32}), x,
                                         norm, margins),
                ops().AddRmsNormBackward(x, y, x, norm));
    const at::Tensor gated = ops().GatedActivation(x, Activation::kSilu);
    expect_same(ops().GatedActivation(x, Activation::kSilu, margins), gated);
    expect_same(ops().GatedActivationBackward(gated, x, Activation::kSilu, margins),
                ops().GatedActivationBackward(gated, x, Activation::kSilu));
    const at::Tensor angles = Put(Random({5, 16}).to(at::kFloat));
    const Rotary rotary = {angles.cos(), angles.sin()};
    const HeadLayout heads = {2, 1, 32, {Put(Random({32})), kEpsilon}};
    const Qkv qkv = ops().SplitAndRotate(y, heads, rotary, nullptr, {});
    expect_same(ops().SplitAndRotateBackward(qkv, x, heads, rotary, margins),
                ops().SplitAndRotateBackward(qkv, x, heads, rotary));
  }
}

TEST_P(LayerOpsTest, AddMatmulFloatAddsWithoutRounding) {
  const at::Tensor a = Random({9, 40}), b = Random({40, 17});
  const at::Tensor sum = Put(Random({9, 17}).to(at::kFloat)), before = Double(sum);
  AddMatmulFloat(sum, Put(a), CopyWithMargins(Put(b), {8, 7}), 0.3);
  EXPECT_LT(RelativeError(sum, before.add(a.mm(b), 0.3)), 1e-6);
}

TEST_P(LayerOpsTest, MatmulFloatDoesNotRoundItsResult) {
  const at::Tensor a = Random({40, 9}), b = Random({17, 40});
  const at::Tensor product = MatmulFloat(Put(a).t(), Put(b).t());
  EXPECT_EQ(product.scalar_type(), at::kFloat);
  EXPECT_LT(RelativeError(product, a.t().mm(b.t())), 1e-6);
}

TEST(DispatchTest, RefusesTensorsThatAKernelWouldMisread) {
  const at::Tensor x = at::randn({4, 4});
  const Norm norm = {at::randn({4}), kEpsilon};
  EXPECT_NO_THROW(AddRmsNorm(x, x, norm));
  EXPECT_THROW(AddRmsNorm(x.t(), {}, norm), c10::Error);
  EXPECT_THROW(AddRmsNorm(x, x.slice(0, 1), norm), c10::Error);
  EXPECT_THROW(AddRmsNorm(x.to(at::kBFloat16), {}, norm), c10::Error);
  EXPECT_THROW(AddRmsNorm(x, {}, {}), c10::Error);
}

}  // namespace
}  // namespace cohort::kernels
