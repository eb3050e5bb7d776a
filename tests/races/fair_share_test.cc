#include "learner/cluster/fair_share.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "absl/time/clock.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

using Work = FairShare::Work;

TEST(FairShareTest, JobsThatAlwaysHaveWorkGetTimeByWeightWhateverTheirSteps) {
  FairShare share;
  const std::pair<double, int> jobs[] = {{1, 2}, {3, 2}, {1, 8}};  // Weight, and ms for a step.
  absl::Duration held[3], all, longest;                            // Only the turn guards these.
  std::vector<std::jthread> threads;
  for (int job = 0; job < 3; ++job) {
    threads.emplace_back([&, job] {
      for (bool more = true; more && share.Acquire(job, Work::kStep, {});) {
        const absl::Time began = absl::Now();
        absl::SleepFor(absl::Milliseconds(jobs[job].second));
        const absl::Duration turn = absl::Now() - began;
        held[job] += turn;
        all += turn;
        // If the machine stalls in a turn, the others need time to catch up.
        longest = std::max(longest, turn);
        more = all < std::max(absl::Seconds(1.5), 30 * longest);
        share.Release(job, jobs[job].first);
      }
      share.Forget(job);
    });
  }
  threads.clear();
  EXPECT_NEAR(absl::FDivDuration(held[1], all), 0.6, 0.1);
  EXPECT_NEAR(absl::FDivDuration(held[2], all), 0.2, 0.1);
}

TEST(FairShareTest, ALongStepPausesForANewJobButNotForItsLike) {
  FairShare share;
  ASSERT_TRUE(share.Acquire(1, Work::kStep, {}));
  EXPECT_GT(share.TimeToPause(1, 1), absl::ZeroDuration());
  int steps = 0;  // Only the turn guards it.
  const auto arrive = [&](double weight) {
    std::atomic<bool> waits = false;
    std::jthread other([&, weight, waiting = &waits]() mutable {
      const auto tell = [&] {
        if (waiting != nullptr) *std::exchange(waiting, nullptr) = true;
        return false;
      };
      EXPECT_TRUE(share.Acquire(2, Work::kStep, tell));
      ++steps;
      share.Release(2, weight);
    });
    while (!waits) std::this_thread::yield();
    return other;
  };
  // For this weight, its step counts as one of hours.
  std::jthread other = arrive(1e-12);
  share.Pause(1, 1, {});
  EXPECT_EQ(steps, 1);
  other = arrive(1);
  share.Pause(1, 1, {});
  EXPECT_EQ(steps, 1);
  share.Release(1, 1);
}

TEST(FairShareTest, BriefWorkGoesFirstAndAStopEndsAWait) {
  FairShare share;
  ASSERT_TRUE(share.Acquire(1, Work::kStep, {}));
  EXPECT_FALSE(share.Acquire(2, Work::kStep, [] { return true; }));
  std::vector<int> order;
  std::atomic<bool> waits[2] = {};
  const auto take = [&](int job, Work work) {
    EXPECT_TRUE(share.Acquire(job, work, [&] { return !(waits[job - 3] = true); }));
    order.push_back(job);
    share.Release(job, 1);
  };
  const std::jthread step(take, 3, Work::kStep), brief(take, 4, Work::kBrief);
  while (!waits[0] || !waits[1]) std::this_thread::yield();
  share.Release(1, 1);
  share.AwaitOthers(1, {});
  EXPECT_THAT(order, testing::ElementsAre(4, 3));
}

}  // namespace
}  // namespace cohort
