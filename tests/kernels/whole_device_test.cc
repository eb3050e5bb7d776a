// Tests that take all the ops together.

#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>

#include "kernels/cuda/cuda_ops.h"
#include "kernels/self_check.h"
#include "kernels/synthetic.h"
#include "tests/kernels/fixture.h"

namespace cohort::kernels {
namespace {

using SelfCheckTest = OpsTest;
COHORT_TEST_EACH_SUBJECT(SelfCheckTest, at::kFloat);

TEST_P(SelfCheckTest, PassesSoundKernels) {
  // Without `ops`, each of a GPU's libraries is checked apart.
  const auto checks = CheckKernels(device(), subject() == Subject::kGpu ? nullptr : &ops());
  if (subject() == Subject::kGpu) {
    EXPECT_GT(std::ranges::count(checks, Provider::kFlash, &KernelCheck::provider), 0);
    for (const Provider library : {Provider::kCudnn, Provider::kGroupedProduct})
      EXPECT_EQ(std::ranges::count(checks, library, &KernelCheck::provider) > 0,
                IsHopper(device()));
  }
  EXPECT_FALSE(checks.empty());
  for (const KernelCheck& check : checks) {
    EXPECT_TRUE(check.passed()) << check.name << " by " << NameOf(check.provider) << " differs by "
                                << check.difference << check.error;
  }
}

// A false alarm would stop every job, and a real vocabulary makes for far longer sums.
TEST_P(SelfCheckTest, PassesSoundKernelsAtAModelsSizes) {
  if (subject() < Subject::kGpuTwin) GTEST_SKIP() << "Only a GPU's kernels are checked for a job";
  for (const bool bfloat16 : {true, false}) {
    const KernelShapes shapes = {.bfloat16 = bfloat16,
                                 .hidden = 4096,
                                 .inner = 12288,
                                 .vocabulary = 151936,
                                 .heads = 4,
                                 .group_size = 8,
                                 .delta_key_dim = 128,
                                 .delta_value_dim = 128,
                                 .expert_inner = 768};
    for (const KernelCheck& check : CheckKernels(device(), shapes, Provider::kOwn, &ops())) {
      EXPECT_TRUE(check.passed()) << check.name << " differs by " << check.difference
                                  << check.error;
    }
  }
}

class FaultyOps final : public Ops {
  at::Tensor GatedActivation(const at::Tensor& gate_up, Activation activation,
                             Margins margins) const override {
    return Ops::GatedActivation(gate_up, activation, margins).mul_(1.03);
  }
  at::Tensor Dropout(const at::Tensor& x, const at::Tensor&, uint64_t, float) const override {
    return x.mul(NAN);
  }
  Samples Sample(const at::Tensor&, const at::Tensor&, const SamplingOptions&) const override {
    throw std::runtime_error("no kernel image\nand a backtrace");
  }
};

TEST(SelfCheckFaultTest, NamesEachKernelThatIsWrongOrDoesNotRun) {
  std::vector<std::string> failed;
  const FaultyOps faulty;
  for (const KernelCheck& check : CheckKernels(at::kCPU, {}, Provider::kOwn, &faulty)) {
    if (!check.passed()) failed.push_back(check.name + ":" + check.error);
  }
  EXPECT_EQ(failed, (std::vector<std::string>{
                        "gated_activation:", "dropout:", "low_rank:", "sample:no kernel image"}));
  const KernelShapes learner = {.dropout = false, .generates = false};
  const auto checks = CheckKernels(at::kCPU, learner, Provider::kOwn, &faulty);
  EXPECT_EQ(std::ranges::count(checks, false, &KernelCheck::passed), 2);
}

using GraphTest = OpsTest;
INSTANTIATE_TEST_SUITE_P(, GraphTest, testing::Values(std::tuple(Subject::kGpu, at::kBFloat16)),
                         OpsTest::Name);

TEST_P(GraphTest, ReplayedDecodeStepFollowsNewContents) {
  const c10::cuda::CUDAStreamGuard stream(c10::cuda::getStreamFromPool());
  const SyntheticGroups groups = {2, 70, {90, 100, 110}};
  const int rows = groups.Rows();
  const DecodeLayout layout = groups.Layout(4, device());
  const at::Tensor pages = Random({groups.Pages(), 2, kPageTokens, 128});
  const KvPages cache = {Put(pages), Put(pages.flip(0))};
  const at::Tensor x = Put(Random({rows, 1024})), weight = Put(Random({5000, 256}));
  const at::Tensor keys = Put(Keys(rows)), angles = Put(Random({rows, 64}).to(at::kFloat));
  const Norm norm = {Put(Random({1024})), 1e-6};
  const SamplingOptions sampling = UniformSampling{{}, 50, 0.9}.For(x);
  const auto step = [&] {
    const NewTokens tokens = {AddRmsNorm(x, x, norm).normed,
                              {4, 2, 128},
                              {angles.cos(), angles.sin()},
                              LastSlots(layout)};
    const at::Tensor attended = DecodeAttention(tokens, cache, layout, {0.1}).flatten(1);
    const at::Tensor hidden = GatedActivation(attended, Activation::kSilu);
    return Sample(MatmulFloat(hidden, weight.t()), keys, sampling);
  };
  const at::Tensor before = step().logprobs;
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const Samples replayed = step();
  graph.capture_end();

  x.copy_(Random(x.sizes()));
  keys.copy_(Keys(rows));
  layout.own_lengths.sub_(80);
  graph.replay();
  const Samples expected = step();
  EXPECT_EQ(MaxError(replayed.tokens, expected.tokens), 0);
  EXPECT_EQ(MaxError(replayed.logprobs, expected.logprobs), 0);
  EXPECT_GT(MaxError(replayed.logprobs, before), 0);
}

}  // namespace
}  // namespace cohort::kernels
