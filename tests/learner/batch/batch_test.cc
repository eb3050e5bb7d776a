#include <map>
#include <random>

#include "learner/batch/packing.h"
#include "learner/batch/schedule.h"
#include "learner/batch/step_window.h"
#include "learner/batch/trend.h"
#include "learner/batch/warnings.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;

std::vector<double> OneGroup(const Rewards& rewards) {
  return Advantages({&rewards, 1}, RewardScale::kGroup)[0];
}

v1::Group ScoredGroup(uint64_t id, const std::vector<double>& scores) {
  v1::Group group;
  group.set_id(id);
  v1::RewardOutcome& outcome = *group.add_rewards();
  for (const double score : scores) {
    group.add_samples();
    outcome.add_scores()->set_value(score);
  }
  return group;
}

TEST(Advantages, FollowTheDefinition) {
  EXPECT_NEAR(OneGroup({1, 0, 0, 0, 0})[0], 1.78845, 1e-5);
  EXPECT_THAT(
      OneGroup({1, std::nullopt, 0, 1}),
      ElementsAre(DoubleNear(0.577, 1e-3), 0, DoubleNear(-1.155, 1e-3), DoubleNear(0.577, 1e-3)));
  EXPECT_THAT(OneGroup(Rewards(8, 0.7)), Each(0));
  EXPECT_THAT(OneGroup({3, std::nullopt}), Each(0));
  EXPECT_THAT(OneGroup(Rewards(2)), Each(0));
}

TEST(Advantages, AFailedRewardCountsAsTheWorstButOneThatDoesNotApplyIsLeftOut) {
  v1::JobSpec spec;
  spec.add_rewards()->set_weight(2);
  spec.add_rewards()->set_weight(0.5);
  v1::Group group = ScoredGroup(1, {1, 1, 1, 1});
  group.mutable_rewards(0)->mutable_scores(3)->clear_value();
  v1::RewardOutcome& second = *group.add_rewards();
  second.add_scores()->set_value(4);
  second.add_scores();
  second.add_scores()->set_failed(true);
  second.add_scores();
  EXPECT_EQ(TotalRewards(spec, group), Rewards({4, 2, 2, std::nullopt}));
}

TEST(Packing, CoversEachSampleOnceWithinTheBudgetAndEvenly) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const int ranks = 1 + static_cast<int>(random() % 8);
    const int budget = 200 + static_cast<int>(random() % 3000);
    std::vector<GroupShape> groups(ranks + random() % 12);
    std::map<std::pair<int, int>, int> unplaced;
    for (int group = 0; group < std::ssize(groups); ++group) {
      groups[group].prefix = static_cast<int>(random() % 300);
      const double typical = 20 + random() % 400;
      for (int sample = 0; sample < 8; ++sample) {
        const auto length =
            static_cast<int>(std::min(typical * std::exponential_distribution()(random), 600.0));
        if (groups[group].lengths.emplace_back(length) > 0) unplaced[{group, sample}] = 1;
      }
    }
    double total = 0;
    int64_t busiest = 0;
    for (const Parts& share : SpreadOverRanks(groups, std::vector(ranks, 1.0))) {
      total += static_cast<double>(CountTokens(groups, share));
      busiest = std::max(busiest, CountTokens(groups, share));
      for (const Parts& batch : FillMicroBatches(groups, share, budget)) {
        EXPECT_TRUE(CountTokens(groups, batch) <= budget ||
                    (batch.size() == 1 && batch[0].samples.size() == 1));
        for (const Part& part : batch) {
          for (const int sample : part.samples) EXPECT_EQ(unplaced.erase({part.group, sample}), 1);
        }
      }
    }
    EXPECT_THAT(unplaced, IsEmpty());
    EXPECT_LE(busiest, 1.1 * total / ranks) << "trial " << trial;
  }
}

TEST(Packing, KeepsGroupsWholeWhenThatIsEven) {
  const std::vector<GroupShape> groups(6, {1000, {10, 20, 30}});
  for (const Parts& share : SpreadOverRanks(groups, std::vector(3, 1.0)))
    EXPECT_EQ(CountTokens(groups, share), 2120);
}

TEST(Packing, AFasterRankGetsMoreInProportion) {
  const std::vector<GroupShape> groups(12, {100, {50, 150, 200}});
  const std::vector<Parts> shares = SpreadOverRanks(groups, std::vector{70e12, 140e12, 70e12});
  EXPECT_EQ(CountTokens(groups, shares[0]), 1500);
  EXPECT_EQ(CountTokens(groups, shares[1]), 3000);
}

TEST(Packing, GroupsStayWhereTheyWereSampledUnlessTheStepWouldBeLonger) {
  std::mt19937 random(3);
  double with_homes = 0, without = 0;
  for (int trial = 0; trial < 200; ++trial) {
    const int ranks = 2 + static_cast<int>(random() % 3);
    std::vector<GroupShape> groups(8 * ranks);
    for (int index = 0; index < std::ssize(groups); ++index) {
      GroupShape& group = groups[index] = {500 + static_cast<int>(random() % 1000)};
      for (int i = 0; i < 8; ++i) group.lengths.push_back(1 + static_cast<int>(random() % 100));
      group.home = trial % 10 == 0 ? 0 : index % ranks;
      group.saved_at_home = group.prefix / 3;
    }
    const auto step_time = [&](const std::vector<GroupShape>& planned) {
      const std::vector<Parts> shares = SpreadOverRanks(planned, std::vector(ranks, 1.0));
      int64_t busiest = 0;
      size_t samples = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        int64_t tokens = CountTokens(groups, shares[rank]);
        for (const Part& part : shares[rank]) {
          if (groups[part.group].home == rank) tokens -= groups[part.group].saved_at_home;
          samples += part.samples.size();
        }
        busiest = std::max(busiest, tokens);
      }
      EXPECT_EQ(samples, 8 * groups.size());
      return static_cast<double>(busiest);
    };
    std::vector<GroupShape> homeless = groups;
    for (GroupShape& group : homeless) group = {group.prefix, group.lengths};
    const double ours = step_time(groups), blind = step_time(homeless);
    EXPECT_LE(ours, 1.03 * blind) << "trial " << trial;
    with_homes += ours;
    without += blind;
  }
  EXPECT_LT(with_homes, 0.9 * without);
}

TEST(StepWindow, WaitsForALateGroupAndRunsAheadOnlySoFar) {
  v1::JobSpec spec;
  spec.add_rewards()->set_weight(1);
  spec.set_prompts_per_step(2);
  spec.set_max_staleness(1);
  StepWindow window(spec, /*steps_left=*/3);
  uint64_t pushed = 0;
  const auto fill = [&] {
    while (window.Room() > 0) {
      auto assignment = std::make_shared<v1::Assignment>();
      assignment->set_id(++pushed);
      window.Push(10 * static_cast<int64_t>(pushed), assignment);
    }
    return pushed;
  };
  std::vector<std::shared_ptr<const v1::Assignment>> again;
  EXPECT_EQ(fill(), 4);
  for (const uint64_t id : {4, 3, 2}) window.Deliver(ScoredGroup(id, {0, 1}));
  EXPECT_FALSE(window.TakeStep(again)->has_value());
  window.Deliver(ScoredGroup(1, {0, 1}));
  EXPECT_EQ(window.TakeStep(again)->value().next_serial, 21);
  EXPECT_EQ(fill(), 6);
  EXPECT_EQ(window.TakeStep(again)->value().rollouts[0].serial, 30);
  EXPECT_EQ(fill(), 6);
}

TEST(Schedule, EpochsRoundUpToWholeSteps) {
  v1::JobSpec spec;
  spec.set_prompts_per_step(10);
  spec.set_num_train_epochs(1.1);
  EXPECT_EQ(TotalSteps(spec, 100), 11);
  EXPECT_EQ(TotalSteps(spec, 101), 12);
  spec.set_warmup_ratio(0.25);
  spec.set_learning_rate(3);
  EXPECT_DOUBLE_EQ(LearningRate(spec, 1, 10), 1);
}

TEST(Measures, PassAtKIsUnbiased) {
  EXPECT_DOUBLE_EQ(PassAtK(4, 1, 2), 0.5);
  EXPECT_DOUBLE_EQ(PassAtK(4, 0, 4), 0);
  EXPECT_DOUBLE_EQ(PassAtK(4, 3, 2), 1);
}

TEST(Warnings, EachIsGivenOnceAndOnlyForItsCause) {
  const Metrics healthy = {{"frac_reward_zero_std", 0.3},
                           {"completions/clipped_ratio", 0.1},
                           {"entropy", 1},
                           {"logprob_gap", 0.01}};
  const std::tuple<const char*, double, const char*> faults[] = {
      {"frac_reward_zero_std", 1, "flat"},
      {"completions/clipped_ratio", 0.9, "cut off"},
      {"entropy", 0.01, "entropy is collapsing"},
      {"logprob_gap", 0.3, "log-prob gap"}};
  const v1::JobSpec spec;
  for (const auto& [name, value, words] : faults) {
    Warnings warnings(spec);
    for (int step = 0; step < 20; ++step) EXPECT_THAT(warnings.AfterStep(healthy), IsEmpty());
    Metrics faulty = healthy;
    faulty[name] = value;
    std::vector<std::string> given;
    for (int step = 0; step < 30; ++step) {
      for (const std::string& text : warnings.AfterStep(faulty)) given.push_back(text);
    }
    EXPECT_THAT(given, ElementsAre(HasSubstr(words)));
  }
}

TEST(Warnings, CompletionsWithoutRewardsAreNotSaidToHaveEqualOnes) {
  const v1::JobSpec spec;
  Warnings warnings(spec);
  const Metrics metrics = {{"reward", NAN}, {"frac_unscored", 1}, {"frac_reward_zero_std", 1}};
  for (int step = 0; step < 9; ++step) EXPECT_THAT(warnings.AfterStep(metrics), IsEmpty());
  EXPECT_THAT(warnings.AfterStep(metrics), ElementsAre(HasSubstr("got no reward")));
}

TEST(Warnings, NoneIsGivenWhileAWordyModelLearnsItsTask) {
  const v1::JobSpec spec;
  Warnings warnings(spec);
  v1::Trend trend;
  for (int step = 0; step < 60; ++step) {
    const double done = std::min(step / 20.0, 1.0);
    const Metrics metrics = {{"reward", done},
                             {"frac_reward_zero_std", done},
                             {"completions/clipped_ratio", 1 - done},
                             {"entropy", 2.01 - 2 * done},
                             {"logprob_gap", 0},
                             {"grad_norm", 1},
                             {"learning_rate", 1}};
    FollowStep(metrics, /*highest_reward=*/1, trend);
    EXPECT_THAT(warnings.AfterStep(metrics, trend), IsEmpty()) << step;
  }
}

}  // namespace
}  // namespace cohort
