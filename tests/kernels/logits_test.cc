#include "kernels/logits.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/synthetic.h"
#include "tests/kernels/fixture.h"

namespace cohort::kernels {
namespace {

at::Tensor LogProbFormula(at::Tensor logits, const LogitOptions& options) {
  if (options.softcap > 0) logits = logits.div(options.softcap).tanh().mul(options.softcap);
  if (options.banned.defined()) logits = logits.masked_fill(options.banned.cpu(), -INFINITY);
  return logits.div(options.temperature).log_softmax(-1);
}

// TopKLogitsWarper and then TopPLogitsWarper, step by step as transformers has them.
at::Tensor NarrowAsTransformers(at::Tensor scores, int top_k, double top_p) {
  if (top_k > 0) {
    const at::Tensor kth = std::get<0>(scores.topk(std::min<int>(top_k, scores.size(0))))[-1];
    scores = scores.masked_fill(scores.lt(kth), -INFINITY);
  }
  const auto [sorted, order] = scores.sort();
  const at::Tensor removed = sorted.softmax(0).cumsum(0).le(1 - top_p);
  removed[-1].fill_(false);
  return scores.masked_fill(removed.scatter(0, order, removed), -INFINITY).softmax(0);
}

class SampleTest : public OpsTest {
 protected:
  Samples Draw(const at::Tensor& logits, const at::Tensor& keys, const UniformSampling& options) {
    const Samples samples = ops().Sample(Put(logits), Put(keys), options.For(Put(logits)));
    return {samples.tokens.cpu(), samples.logprobs.cpu()};
  }

  // Pearson's test at about five standard deviations. Rare ids share one cell.
  void ExpectDistribution(const at::Tensor& logits, const UniformSampling& options, int draws) {
    const at::Tensor logprobs = LogProbFormula(logits, options.logits);
    const at::Tensor expected =
        NarrowAsTransformers(logprobs, options.top_k, options.top_p).mul(draws);
    const Samples samples = Draw(logits.repeat({draws, 1}), Keys(draws), options);
    const at::Tensor counts = Double(samples.tokens.bincount({}, logits.size(0)));
    EXPECT_EQ(counts.masked_select(expected.eq(0)).sum().item<double>(), 0);
    EXPECT_LT(MaxError(samples.logprobs, logprobs.index_select(0, samples.tokens)), 1e-5);

    const at::Tensor is_common = expected.ge(5);
    EXPECT_EQ(counts.masked_select(expected.ge(15)).eq(0).sum().item<int>(), 0);
    const auto rare = [&](const at::Tensor& x) { return x.masked_fill(is_common, 0).sum(); };
    const at::Tensor terms = counts.sub(expected).square().div(expected).masked_select(is_common);
    const at::Tensor rest = rare(counts).sub(rare(expected)).square().div(rare(expected).add(1));
    const double cells = terms.size(0) + 1;
    EXPECT_LT(terms.sum().add(rest).item<double>(), cells + 5 * std::sqrt(2 * cells));
  }
};
COHORT_TEST_EACH_SUBJECT(SampleTest, at::kFloat);

TEST_P(SampleTest, DrawsFollowTheSoftmax) {
  ExpectDistribution(Random({1100}, 2), {.logits = {.temperature = 0.8}}, 3000);
}

TEST_P(SampleTest, DrawsFollowTransformersTopKAndTopP) {
  const at::Tensor logits = Random({600}, 2);
  const LogitOptions base = {1.3, 8, Put(RandomIntegers(0, 4, {600}).eq(0))};
  for (const auto& [top_k, top_p] : {std::pair{5, 1.f}, {0, 0.2f}, {12, 0.6f}, {0, 1e-6f}}) {
    SCOPED_TRACE(testing::Message() << "top_k " << top_k << ", top_p " << top_p);
    ExpectDistribution(logits, {base, top_k, top_p}, 400);
  }
}

TEST_P(SampleTest, TopKKeepsTiesAndMayExceedTheAllowedIds) {
  const at::Tensor logits = at::tensor({1., -3., 1., 2., 1., 0.5});
  ExpectDistribution(logits, {.top_k = 2}, 200);
  ExpectDistribution(logits, {.logits = {.banned = Put(logits.eq(1))}, .top_k = 5}, 200);
}

TEST_P(SampleTest, DrawsTheTwinsTokensDespiteRounding) {
  for (const int vocabulary : {1, 37, 512, 1027, 20000}) {
    const at::Tensor logits = Random({12, vocabulary}, 2).to(at::kFloat), keys = Keys(12);
    const at::Tensor banned = RandomIntegers(0, 9, {vocabulary}).eq(0);
    banned[0].fill_(false);
    banned.slice(0, 1024, 2048).fill_(true);
    for (UniformSampling options : std::vector<UniformSampling>{{},
                                                                {{0.7, 5, banned}},
                                                                {{1, 0, banned}, 50},
                                                                {{}, 0, 0.9},
                                                                {{2, 9, banned}, 700, 0.8}}) {
      SCOPED_TRACE(testing::Message() << vocabulary << " ids, top_k " << options.top_k);
      const Samples expected = ReferenceOps().Sample(logits, keys, options.For(logits));
      options.logits.banned = Put(options.logits.banned);
      const Samples actual = Draw(Random(logits.sizes(), 1e-6).add(logits), keys, options);
      EXPECT_EQ(MaxError(actual.tokens, expected.tokens), 0);
      EXPECT_LT(MaxError(actual.logprobs, expected.logprobs), 2e-5);
    }
  }
}

TEST_P(SampleTest, GreedyTakesTheFirstTopIdThatIsAllowed) {
  const at::Tensor logits = Random({1, 1500});
  for (const int id : {3, 700, 701, 1400}) logits[0][id].fill_(id == 3 ? 9 : 7);
  LogitOptions options = {.temperature = 0, .banned = Put(logits[0].eq(9))};
  const Samples samples = Draw(logits, Keys(1), {options, 3, 0.5});
  EXPECT_EQ(samples.tokens.item<int>(), 700);
  options.temperature = 1;
  EXPECT_LT(MaxError(samples.logprobs[0], LogProbFormula(logits, options)[0][700]), 1e-5);
}

TEST_P(SampleTest, BannedIdWithTheTopLogitIsNeverDrawn) {
  const at::Tensor logits = at::tensor({0., 200., 0.});
  const Samples samples =
      Draw(logits.repeat({100, 1}), Keys(100), {.logits = {.banned = Put(logits.gt(0))}});
  EXPECT_FALSE(samples.tokens.eq(1).any().item<bool>());
  EXPECT_LT(samples.logprobs.add(std::log(2)).abs().max().item<double>(), 1e-6);
}

TEST_P(SampleTest, RowWithNanOrInfinityGivesNoToken) {
  const at::Tensor logits = Random({4, 600});
  logits[0][599].fill_(NAN);
  logits[1][5].fill_(INFINITY);
  logits[2].slice(0, 0, 599).fill_(-INFINITY);
  logits[3].fill_(-INFINITY);
  for (const UniformSampling& options : {UniformSampling{}, {{0}}, {{}, 3, 0.5}}) {
    EXPECT_EQ(MaxError(Draw(logits, Keys(4), options).tokens, at::tensor({-1, -1, 599, -1})), 0);
  }
  EXPECT_EQ(Draw(logits, Keys(4), {{1, 30}}).tokens[1].item<int>(), -1);
}

class LogProbsTest : public OpsTest {
 protected:
  void ExpectFormula(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets,
                     const LogitOptions& options, double tolerance = 1e-5) {
    const at::Tensor all = LogProbFormula(hidden.requires_grad_().mm(weight.t()), options);
    const at::Tensor logprobs = all.gather(1, targets.unsqueeze(1)).squeeze(1);
    logprobs.sum().backward();
    const at::Tensor entropy = all.exp().mul(all.clamp_min(-1e4)).sum(1).neg();
    for (const bool with_grad : {false, true}) {
      const TokenLogProbs actual =
          ops().FusedLogProbs(Put(hidden), Put(weight), Put(targets), options, with_grad);
      // These bounds hold in bfloat16 too, because the logits are not rounded to it.
      EXPECT_LT(MaxError(actual.logprobs, logprobs), tolerance);
      EXPECT_LT(MaxError(actual.entropy, entropy), 2 * tolerance);
      ASSERT_EQ(actual.grad_hidden.defined(), with_grad);
      if (!with_grad) continue;
      EXPECT_EQ(actual.grad_hidden.scalar_type(), type());
      EXPECT_LT(RelativeError(actual.grad_hidden, hidden.grad()), 2 * Rounding());
    }
  }
};
COHORT_TEST_EACH_SUBJECT(LogProbsTest, at::kFloat, at::kBFloat16);

TEST_P(LogProbsTest, MatchesAutograd) {
  for (const int vocabulary : {2, 37, 1000, 9001, 20000}) {
    SCOPED_TRACE(vocabulary);
    const at::Tensor targets = RandomIntegers(0, vocabulary, {5});
    targets[0].fill_(vocabulary - 1);
    const at::Tensor banned = RandomIntegers(0, 4, {vocabulary}).eq(0).index_fill(0, targets, 0);
    for (const LogitOptions& options : {LogitOptions{}, {0.7, 4, Put(banned)}}) {
      ExpectFormula(Random({5, 24}), Random({vocabulary, 24}, 0.5), targets, options);
    }
  }
}

TEST_P(LogProbsTest, HandlesTargetsFarBelowTheTopLogit) {
  // Logits reach several hundred, where float32 itself has steps of 3e-5.
  ExpectFormula(Random({9, 8}, 8), Random({200, 8}, 4), RandomIntegers(0, 200, {9}), {}, 1e-4);
}

TEST_P(LogProbsTest, WorksThroughMoreRowsThanOneChunk) {
  const int64_t rows = LogitChunkRows(8, sizeof(float), device()) + 3;
  ExpectFormula(Random({rows, 4}), Random({8, 4}), RandomIntegers(0, 8, {rows}), {});
}

TEST_P(LogProbsTest, AgreesWithTheSamplerOnLogitsTwoOneZero) {
  const at::Tensor logits = at::tensor({2., 1., 0.}).unsqueeze(0);
  const LogitOptions options = {.temperature = 0.5};
  const Samples samples = ops().Sample(Put(logits.to(at::kFloat)), Put(Keys(1)),
                                       UniformSampling{options, 1}.For(Put(logits)));
  const TokenLogProbs learner = ops().FusedLogProbs(Put(logits.new_ones({1, 1})), Put(logits.t()),
                                                    samples.tokens, options, false);
  EXPECT_EQ(samples.tokens.item<int>(), 0);
  EXPECT_NEAR(samples.logprobs.item<double>(), -0.142932, 1e-6);
  EXPECT_NEAR(learner.logprobs.item<double>(), -0.142932, 1e-6);
}

TEST_P(LogProbsTest, NanReachesOnlyItsOwnRow) {
  const at::Tensor hidden = Random({2, 8});
  hidden[0][3].fill_(NAN);
  const TokenLogProbs result =
      ops().FusedLogProbs(Put(hidden), Put(Random({40, 8})), Put(at::tensor({1L, 2L})), {}, true);
  EXPECT_TRUE(result.logprobs[0].isnan().item<bool>());
  EXPECT_TRUE(result.grad_hidden[0].isnan().all().item<bool>());
  EXPECT_TRUE(result.logprobs[1].isfinite().item<bool>());
  EXPECT_TRUE(result.grad_hidden[1].isfinite().all().item<bool>());
}

TEST(LogitChunkTest, ScratchMemoryStaysWithinItsBound) {
  for (const at::Device device : {at::kCPU, at::kCUDA}) {
    for (const int64_t vocabulary : {100, 49152, 151936, 262208, 50'000'000}) {
      for (const int bytes : {4, 6, 8, 24}) {
        const int64_t rows = LogitChunkRows(vocabulary, bytes, device);
        EXPECT_GT(rows, 0);
        EXPECT_LE(rows * vocabulary * bytes,
                  LogitScratchBytes(vocabulary, at::Device(device).is_cuda()));
      }
    }
  }
}

}  // namespace
}  // namespace cohort::kernels
