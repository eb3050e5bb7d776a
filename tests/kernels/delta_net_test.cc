#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>

#include "tests/kernels/fixture.h"

namespace cohort::kernels {
namespace {

class DeltaNetTest : public OpsTest {
 protected:
  DeltaNetWeights NewWeights(int key_dim, int value_dim) {
    DeltaNetWeights weights = {2, 4, key_dim, value_dim, 1e-5};
    weights.convolution = Random({4, weights.channels()}, 0.5).to(at::kFloat);
    weights.rate = at::tensor({0.001F, 0.01F, 0.1F, 8.F});
    weights.bias = Random({4}).to(at::kFloat);
    weights.norm = Random({value_dim}).to(at::kFloat);
    for (at::Tensor* part : {&weights.convolution, &weights.rate, &weights.bias, &weights.norm})
      *part = Put(*part);
    return weights;
  }

  // The definition for one whole sequence, in float64 and open to autograd.
  static at::Tensor Expected(const at::Tensor& joined, const DeltaNetWeights& w) {
    const int64_t tokens = joined.size(0);
    const auto parts = joined.split_with_sizes({w.channels(), w.values(), 4, 4}, 1);
    const at::Tensor windows = at::constant_pad_nd(parts[0], {0, 0, 3, 0}).unfold(0, 4, 1);
    const auto qkv = at::silu(windows.mul(Double(w.convolution).t()).sum(2))
                         .split_with_sizes({w.keys(), w.keys(), w.values()}, 1);
    const auto unit = [&](const at::Tensor& flat) {
      const at::Tensor x = flat.view({tokens, 2, 1, -1}).repeat_interleave(2, 1);
      return x.div(x.square().sum(3, true).add(1e-6).sqrt()).unbind();
    };
    const auto by_head = [&](const at::Tensor& x) {
      return x.reshape({tokens, 4, 1, -1}).unbind();
    };
    const auto q = unit(qkv[0]), k = unit(qkv[1]), v = by_head(qkv[2]);
    const auto beta = by_head(parts[2].sigmoid());
    const auto decay =
        by_head(at::softplus(parts[3].add(Double(w.bias))).mul(-Double(w.rate)).exp());
    at::Tensor state = joined.new_zeros({4, w.key_dim, w.value_dim});
    std::vector<at::Tensor> reads;
    for (int64_t t = 0; t < tokens; ++t) {
      state = state.mul(decay[t]);
      state = state.add(k[t].mT().mul(v[t].sub(k[t].bmm(state)).mul(beta[t])));
      reads.push_back(q[t].bmm(state).div(std::sqrt(w.key_dim)));
    }
    const at::Tensor read = at::stack(reads);
    return read.div(read.square().mean(3, true).add(w.epsilon).sqrt())
        .mul(Double(w.norm))
        .flatten(1)
        .mul(at::silu(parts[1]));
  }

  // Each group is the lengths of a prefix and of its samples.
  void CheckChunks(const DeltaNetWeights& weights, const std::vector<std::vector<int>>& groups,
                   bool fused, double tolerance) {
    std::vector<DeltaRun> runs;
    int tokens = 0;
    for (int group = 0; group < std::ssize(groups); ++group) {
      const int slot = groups[group][0] > 0 ? group + 1 : 0;
      for (size_t i = slot == 0; i < groups[group].size(); tokens += groups[group][i++])
        runs.push_back({tokens, groups[group][i], i > 0 ? slot : 0, i > 0 ? 0 : slot});
    }
    const at::Tensor joined = Random({tokens, weights.columns()});
    // Equal keys that are written in full are the hardest system to solve.
    joined.narrow(0, 150, 100).copy_(joined[150].clone()).slice(1, -8, -4).fill_(8);
    joined.requires_grad_();
    std::vector<at::Tensor> outputs;
    at::Tensor prefix;
    for (const DeltaRun& run : runs) {
      const at::Tensor rows = joined.narrow(0, run.begin, run.length);
      if (run.source == 0) prefix = rows;
      const at::Tensor whole = run.source == 0 ? rows : at::cat({prefix, rows});
      outputs.push_back(Expected(whole, weights).slice(0, -run.length));
    }
    const at::Tensor expected = at::cat(outputs), grad = Random(expected.sizes());
    expected.backward(grad);

    const auto plan = PlanDeltaNet(runs, 3, device(), fused, /*slab_chunks=*/8);
    DeltaTape tape;
    EXPECT_LT(RelativeError(DeltaNet(Put(joined), weights, *plan, nullptr, &tape), expected),
              tolerance);
    const at::Tensor back = DeltaNetBackward(Put(grad), Put(joined), weights, *plan, tape, {8, 8});
    const int edges[] = {0,  weights.keys(), 2 * weights.keys(), weights.channels(), -8,
                         -4, INT_MAX};
    for (size_t part = 0; part + 1 < std::size(edges); ++part) {
      const int begin = edges[part], end = edges[part + 1];
      EXPECT_LT(RelativeError(back.slice(1, begin, end), joined.grad().slice(1, begin, end)),
                tolerance)
          << "from column " << begin;
    }
  }

  double Tolerance() const { return type() == at::kFloat ? 2e-5 : Rounding(); }
};
COHORT_TEST_EACH_SUBJECT(DeltaNetTest, at::kFloat, at::kBFloat16);

TEST_P(DeltaNetTest, StepsGoOnFromASharedPrefixAndThenFromThemselves) {
  for (const auto& [key_dim, value_dim] : {std::pair(12, 40), std::pair(128, 128)}) {
    const DeltaNetWeights weights = NewWeights(key_dim, value_dim);
    const at::Tensor prefix = Random({5, weights.columns()}),
                     own = Random({3, 3, weights.columns()});
    const DeltaStates states = {weights.norm.new_zeros({4, 4, key_dim, value_dim}),
                                weights.norm.new_zeros({4, 3, weights.channels()})};
    const DeltaRun run = {0, 5, 0, 1};
    DeltaNet(Put(prefix), weights, *PlanDeltaNet({&run, 1}, 3, device()), &states, nullptr);
    const at::Tensor targets = Put(at::tensor({2, 0, 3}, at::kInt));
    for (int step = 0; step < 3; ++step) {
      const at::Tensor sources = step == 0 ? targets.clamp_max(1) : targets;
      const at::Tensor out =
          ops().DeltaNetStep(Put(own.select(1, step)), weights, states, sources, targets, {8, 8});
      for (const int row : {0, 2}) {
        const at::Tensor expected = Expected(at::cat({prefix, own[row]}), weights)[5 + step];
        EXPECT_LT(RelativeError(out[row], expected), Tolerance());
      }
      EXPECT_FALSE(out[1].any().item<bool>());
    }
    EXPECT_FALSE(states.matrices[0].any().item<bool>() || states.tails[0].any().item<bool>());
  }
}

TEST_P(DeltaNetTest, ChunksGiveTheDefinitionAndItsGradient) {
  if (subject() != Subject::kCpu && subject() != Subject::kGpu) GTEST_SKIP() << "It is plain ATen";
  // One has several slabs, and one several batches.
  CheckChunks(NewWeights(12, 20),
              {{1, 1, 2}, {0, 3}, {2, 64, 65}, {600, 5}, {63, 1, 1, 2, 3, 4, 8, 9, 17, 33}, {7}},
              /*fused=*/false, Tolerance());
}

TEST_P(DeltaNetTest, FusedChunksGiveThemOnTensorCores) {
  if (subject() != Subject::kGpu || type() == at::kFloat) GTEST_SKIP() << "It is for bfloat16 GPUs";
  constexpr double kOperandsAreRounded = 0x1p-6;
  CheckChunks(NewWeights(128, 128), {{1, 2, 17}, {0, 3}, {322, 65}, {258, 1}}, /*fused=*/true,
              kOperandsAreRounded);
}

}  // namespace
}  // namespace cohort::kernels
