#include "rewards/scorer.h"

#include <atomic>
#include <future>
#include <latch>
#include <thread>

#include "rewards/reward.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

// Scores a group with its step, times a factor. With a gate, it first waits to be cancelled.
class StepReward : public Reward {
 public:
  StepReward(int factor, bool gated, std::atomic<int>& calls)
      : factor_(factor), gated_(gated), calls_(calls) {}

  absl::StatusOr<v1::RewardOutcome> Score(const RewardGroup& group) override {
    ++calls_;
    calls_.notify_all();
    if (gated_) cancelled_.wait();
    v1::RewardOutcome outcome;
    outcome.add_scores()->set_value(factor_ * group.step);
    return outcome;
  }
  void Cancel() override { cancelled_.count_down(); }

 private:
  const int factor_;
  const bool gated_;
  std::atomic<int>& calls_;
  std::latch cancelled_{1};
};

void AwaitCalls(const std::atomic<int>& calls, int wanted) {
  for (int seen = calls; seen < wanted; seen = calls) calls.wait(seen);
}

TEST(Scorer, GroupsFromManyThreadsEachGetTheirOwnOutcomes) {
  constexpr int kThreads = 4, kGroups = 200;
  std::vector<std::promise<std::vector<v1::RewardOutcome>>> results(kGroups);
  std::atomic<int> calls = 0;
  std::vector<Scorer::Part> parts;
  parts.push_back({"once", std::make_unique<StepReward>(1, false, calls), 3});
  parts.push_back({"twice", std::make_unique<StepReward>(2, false, calls), 2});
  Scorer scorer(std::move(parts));
  std::vector<std::jthread> callers;
  for (int first = 0; first < kThreads; ++first) {
    callers.emplace_back([&, first] {
      for (int step = first; step < kGroups; step += kThreads) {
        const auto done = [&, step](auto outcomes) { results[step].set_value(outcomes); };
        scorer.Score(nullptr, {{"text"}}, done, step);
      }
    });
  }
  callers.clear();
  for (int step = 0; step < kGroups; ++step) {
    const std::vector<v1::RewardOutcome> outcomes = results[step].get_future().get();
    EXPECT_EQ(outcomes[0].scores(0).value(), step);
    EXPECT_EQ(outcomes[1].scores(0).value(), 2 * step);
  }
  EXPECT_EQ(calls, 2 * kGroups);
}

TEST(Scorer, AStuckRewardHoldsUpNoOtherAndKeepsToItsThreads) {
  std::atomic<int> stuck_calls = 0, quick_calls = 0, finished = 0;
  {
    std::vector<Scorer::Part> parts;
    parts.push_back({"stuck", std::make_unique<StepReward>(1, true, stuck_calls), 3});
    parts.push_back({"quick", std::make_unique<StepReward>(1, false, quick_calls), 1});
    Scorer scorer(std::move(parts));
    for (int i = 0; i < 50; ++i) scorer.Score(nullptr, {{"text"}}, [&](auto) { ++finished; });
    AwaitCalls(quick_calls, 50);
    AwaitCalls(stuck_calls, 3);
  }
  EXPECT_EQ(stuck_calls, 3);
  EXPECT_EQ(finished, 0);
}

}  // namespace
}  // namespace cohort
