#include "learner/batch/totals.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "learner/batch/metrics.h"
#include "tests/support/property.h"

namespace cohort {
namespace {

struct Scored {
  v1::JobSpec spec;
  std::vector<v1::Group> groups;
};

void Fail(v1::Group& group, int reward, int sample) {
  v1::RewardScore& score = *group.mutable_rewards(reward)->mutable_scores(sample);
  score.clear_value();
  score.set_failed(true);
}

// Some scores do not apply, and some have failed already.
Scored DrawScores(const std::vector<double>& values) {
  Scored scored;
  for (int left = 1 + Pick(3); left > 0; --left) {
    v1::RewardSpec& reward = *scored.spec.add_rewards();
    reward.set_name(std::to_string(left));
    reward.set_weight(OneOf<double>({1, 0.25, 3, -1}));
  }
  const int samples = 2 + Pick(4);
  scored.groups.resize(1 + Pick(3));
  for (v1::Group& group : scored.groups) {
    while (group.samples_size() < samples) group.add_samples();
    for (int reward = 0; reward < scored.spec.rewards_size(); ++reward) {
      v1::RewardOutcome& outcome = *group.add_rewards();
      for (int sample = 0; sample < samples; ++sample) {
        v1::RewardScore& score = *outcome.add_scores();
        const int kind = Pick(10);
        if (kind == 0) score.set_failed(true);
        if (kind > 1) score.set_value(OneOf(values));
      }
    }
  }
  return scored;
}

double HeldOutReward(const Scored& scored) {
  RolloutStats stats(scored.spec, 0);
  for (const v1::Group& group : scored.groups) stats.Add(group);
  return stats.ForEvaluation().at("reward");
}

TEST(FailedScore, NeverHasAHigherAdvantageThanItsGroupsWorst) {
  EXPECT_TRUE(Holds([] {
    Scored scored = DrawScores({-1e308, -7, -1, 0, 0.5, 1, 40, 1e308});
    const int sample = Pick(scored.groups[0].samples_size());
    Fail(scored.groups[0], Pick(scored.spec.rewards_size()), sample);
    std::vector<Rewards> rewards;
    for (const v1::Group& group : scored.groups)
      rewards.push_back(TotalRewards(scored.spec, group));
    const std::vector<double> own = Advantages(
        rewards,
        OneOf<RewardScale>({RewardScale::kGroup, RewardScale::kBatch, RewardScale::kNone}))[0];
    RC_ASSERT(own[sample] == std::ranges::min(own));
  }));
}

// No rule can know that a failed score would have been lower than 0 and than all that were given.
// So scores lie from 0 to 1, or the reward gives its lowest and highest once more elsewhere.
TEST(FailedScore, NeverRaisesTheHeldOutReward) {
  EXPECT_TRUE(Holds([] {
    const bool wide = Pick(2) == 1;
    Scored scored =
        DrawScores(wide ? std::vector<double>{-7, -1, 0, 40} : std::vector{0.0, 0.25, 0.5, 1.0});
    if (wide) {
      for (v1::RewardOutcome& outcome :
           *scored.groups.emplace_back(scored.groups[0]).mutable_rewards()) {
        for (int i = 0; i < outcome.scores_size(); ++i) {
          outcome.mutable_scores(i)->set_failed(false);
          outcome.mutable_scores(i)->set_value(i == 0 ? -7 : 40);
        }
      }
    }
    const double before = HeldOutReward(scored);
    const int reward = Pick(scored.spec.rewards_size());
    Fail(scored.groups[0], reward, Pick(scored.groups[0].samples_size()));
    const double broken = HeldOutReward(scored);
    RC_ASSERT(!(broken > before + 1e-9));
    scored.groups[0].mutable_rewards(reward)->set_down(true);
    for (int sample = 0; sample < scored.groups[0].samples_size(); ++sample)
      Fail(scored.groups[0], reward, sample);
    RC_ASSERT(HeldOutReward(scored) <= broken + 1e-9);
  }));
}

TEST(FailedScore, OfARewardWithoutWeightChangesNothing) {
  EXPECT_TRUE(Holds([] {
    Scored scored = DrawScores({-1, 0, 1});
    v1::Group& group = scored.groups[0];
    const Rewards before = TotalRewards(scored.spec, group);
    scored.spec.add_rewards()->set_weight(0);
    v1::RewardOutcome& outcome = *group.add_rewards();
    outcome.set_down(Pick(2) == 1);
    while (outcome.scores_size() < group.samples_size()) outcome.add_scores()->set_failed(true);
    RC_ASSERT(TotalRewards(scored.spec, group) == before);
  }));
}

TEST(Advantages, OfHugeRewardsAreThoseOfOrdinaryOnes) {
  const Rewards huge = {0, 1e308, 0, 1e308};
  EXPECT_NEAR(Advantages({&huge, 1}, RewardScale::kGroup)[0][1], std::sqrt(0.75), 1e-12);
}

}  // namespace
}  // namespace cohort
