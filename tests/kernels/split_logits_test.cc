#include "kernels/split_logits.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <thread>

#include "tests/support/testing.h"

namespace cohort::kernels {
namespace {

// The shards' bounds lie inside blocks of the sampler, and the third has only banned ids.
constexpr int64_t kBounds[] = {0, 700, 760, 800, 2000};
constexpr int kSplitShards = 4, kSplitIds = 2000, kSplitRows = 200;

class SplitLogitsTest : public testing::TestWithParam<float> {
 protected:
  SplitLogitsTest() { banned_.slice(0, 750, 800).fill_(true); }

  // Calls `check` in each shard, with a function that takes its ids from a tensor's dimension.
  void InEachShard(const auto& check) {
    const Rendezvous store = Rendezvous::Serve("127.0.0.1", absl::Minutes(1)).value();
    std::vector<std::jthread> threads;
    for (int index = 0; index < kSplitShards; ++index) {
      threads.emplace_back([&, index] {
        ShardGroup shards;
        ASSERT_OK(shards.Join({Rendezvous::Join(store.ticket(), absl::Minutes(1)).value(),
                               {index, kSplitShards, at::kCPU, "127.0.0.1", absl::Minutes(1)}}));
        check(SplitVocabulary{shards, kBounds[index], kSplitIds},
              [&](const at::Tensor& all, int dim) {
                return all.slice(dim, kBounds[index], kBounds[index + 1]).contiguous();
              });
        EXPECT_OK(shards.Exchange(0));  // So that none leaves early.
      });
    }
  }

  at::Generator random_ = at::detail::createCPUGenerator(3);
  const at::Tensor banned_ = at::rand({kSplitIds}, random_).lt(0.1);
  const at::Tensor hidden_ = at::randn({kSplitRows, 16}, random_);
  const at::Tensor weight_ = at::randn({kSplitIds, 16}, random_).mul(0.7);
};

TEST_P(SplitLogitsTest, DrawsWhatTheWholeVocabularyDraws) {
  const at::Tensor logits = hidden_.mm(weight_.t());
  logits[5][900] = NAN;
  logits[7].round_();  // Ties.
  const at::Tensor keys = at::randint(1 << 30, {kSplitRows}, random_, at::kLong);
  const float kinds[] = {1, 0, 1, 0, 0, 1, 0.7, 5, 1, 1.3, 0, 0.8, 1, 40, 0.5};
  for (const bool narrows : {false, true}) {
    const at::Tensor rows = at::tensor(at::ArrayRef<float>(kinds)).view({5, 3}).repeat({40, 1});
    if (!narrows) rows.slice(1, 1).copy_(rows[0].slice(0, 1).clone());
    const Samples whole = Sample(logits.clone(), keys, {rows, GetParam(), banned_});
    EXPECT_EQ(whole.tokens.lt(0).sum().item<int>(), 1);
    InEachShard([&](const SplitVocabulary& vocabulary, const auto& own) {
      const Samples split = SampleSplit(own(logits, 1), keys, {rows, GetParam(), own(banned_, 0)},
                                        vocabulary, narrows);
      EXPECT_TRUE(split.tokens.equal(whole.tokens));
      EXPECT_TRUE(split.logprobs.allclose(whole.logprobs, 0, 1e-5, /*equal_nan=*/true));
    });
  }
}

TEST_P(SplitLogitsTest, GivesTheWholeVocabularysLogProbsAndGradient) {
  const at::Tensor targets =
      at::multinomial(banned_.logical_not().to(at::kFloat), kSplitRows, true, random_);
  const TokenLogProbs whole =
      FusedLogProbs(hidden_, weight_, targets, {0.8, GetParam(), banned_}, true);
  InEachShard([&](const SplitVocabulary& vocabulary, const auto& own) {
    const TokenLogProbs split = SplitLogProbs(hidden_, own(weight_, 0), targets,
                                              {0.8, GetParam(), own(banned_, 0)}, true, vocabulary);
    EXPECT_TRUE(split.logprobs.allclose(whole.logprobs, 0, 2e-5));
    EXPECT_TRUE(split.entropy.allclose(whole.entropy, 0, 2e-5));
    EXPECT_TRUE(split.grad_hidden.allclose(whole.grad_hidden, 0, 2e-5));
  });
}

INSTANTIATE_TEST_SUITE_P(Softcaps, SplitLogitsTest, testing::Values(0.f, 4.f));

}  // namespace
}  // namespace cohort::kernels
