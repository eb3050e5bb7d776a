#include <map>
#include <random>

#include "rollout/scheduler/scheduler.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

constexpr uint64_t kLarge = 0, kSmall = 1;

// Runs every sample to its limit, and counts for each job.
class Jobs {
 public:
  using Counts = std::map<uint64_t, int>;

  explicit Jobs(const Scheduler::Options& options) : scheduler(options) {}

  void Add(uint64_t job, int groups, int samples, int prefix, int tokens) {
    while (groups-- > 0) scheduler.Add(++last_id_, prefix, tokens, samples, job);
  }

  // Returns the rows of the last.
  Counts Run(int steps) {
    Counts rows;
    for (; steps > 0; --steps) {
      rows.clear();
      const Scheduler::Step step = scheduler.Plan();
      for (const auto& [group, cache_prefix, resumed] : step.prefills) {
        prefilled[group->job] += cache_prefix ? group->prefix_length : 0;
        for (const int index : resumed)
          prefilled[group->job] += group->samples[index].generated - group->samples[index].cached;
      }
      for (const Scheduler::Row& row : step.rows) {
        const uint64_t job = row.group->job;
        const Scheduler::Sample& sample = row.group->samples[row.sample];
        ++rows[job];
        ++generated[job];
        finished[job] += scheduler.Advance(row, sample.generated + 1 == sample.limit);
      }
    }
    return rows;
  }

  Scheduler scheduler;
  Counts prefilled, generated, finished;

 private:
  uint64_t last_id_ = 0;
};

TEST(Shares, ASmallJobStartsAtOnceAndTheRowsThatItTookLoseNothing) {
  Jobs jobs({.pages = 10'000, .page_tokens = 32, .max_rows = 256, .prefill_tokens = 2048});
  jobs.Add(kLarge, 1024, 16, /*prefix=*/20, /*tokens=*/1000);
  EXPECT_EQ(jobs.Run(100)[kLarge], 256);
  jobs.Add(kSmall, 4, 4, 20, 16);
  EXPECT_EQ(jobs.Run(1), (Jobs::Counts{{kLarge, 240}, {kSmall, 16}}));
  EXPECT_EQ(jobs.Run(16), (Jobs::Counts{{kLarge, 256}}));
  EXPECT_EQ(jobs.prefilled[kLarge], 16 * 20);
  EXPECT_THAT(jobs.scheduler.Unstarted(kLarge, 2), testing::ElementsAre(17, 18));
}

TEST(Shares, ASmallJobStartsAtOnceWhereLongSamplesFillEveryPageOrState) {
  for (const int states : {0, 40}) {
    Jobs jobs({/*pages=*/states > 0 ? 10'000 : 500, 32, /*max_rows=*/256, 2048, 1, states});
    jobs.scheduler.SetWeight(kSmall, 10);
    jobs.Add(kLarge, 1024, 16, /*prefix=*/20, /*tokens=*/1000);
    jobs.Run(500);
    ASSERT_TRUE(jobs.scheduler.is_full());
    jobs.Add(kSmall, 4, 4, 100, 200);
    for (int step = 0; step < 200; ++step) {
      Jobs::Counts rows = jobs.Run(1);
      ASSERT_EQ(rows[kSmall], 16);
      ASSERT_GT(rows[kLarge], 0);
    }
    EXPECT_EQ(jobs.prefilled[kSmall], 4 * 100);
  }
}

TEST(Shares, RowsFollowTheWeightsAndTheirChanges) {
  Jobs jobs({.pages = 10'000, .page_tokens = 32, .max_rows = 120, .prefill_tokens = 2048});
  for (uint64_t job = 0; job < 3; ++job) {
    jobs.scheduler.SetWeight(job, 1.0 + static_cast<double>(job));
    jobs.Add(job, 100, 16, 20, 1000);
    jobs.Run(1);
  }
  EXPECT_EQ(jobs.Run(1), (Jobs::Counts{{0, 20}, {1, 40}, {2, 60}}));
  jobs.scheduler.SetWeight(0, 1e6);
  EXPECT_EQ(jobs.Run(1), (Jobs::Counts{{0, 118}, {1, 1}, {2, 1}}));
}

TEST(Shares, WhateverIsScarceGoesByWeight) {
  struct Case {
    const char* scarce;
    Scheduler::Options options;
    int prefix, tokens, samples;
  };
  for (const Case& it : {Case{"pages", {400, 4, 1000, 1000}, 8, 40, 4},
                         Case{"prefills", {10'000, 32, 1000, 100}, 500, 3, 4},
                         Case{"the only row", {100, 4, 1, 100}, 8, 5, 1}}) {
    Jobs jobs(it.options);
    jobs.scheduler.SetWeight(1, 3);
    for (uint64_t job = 0; job < 2; ++job) jobs.Add(job, 2000, it.samples, it.prefix, it.tokens);
    jobs.Run(2000);
    const double part = 1.0 * jobs.generated[1] / (jobs.generated[0] + jobs.generated[1]);
    EXPECT_NEAR(part, 0.75, 0.04) << it.scarce;
  }
}

TEST(Shares, LongPromptsOfAnotherJobDoNotTakeEveryPrefill) {
  Jobs jobs({.pages = 10'000, .page_tokens = 32, .max_rows = 256, .prefill_tokens = 100});
  jobs.Add(kLarge, 1024, 16, /*prefix=*/2000, /*tokens=*/1);
  jobs.Run(10);
  jobs.Add(kSmall, 4, 4, 20, 1000);
  EXPECT_EQ(jobs.Run(3)[kSmall], 16);
}

TEST(Shares, NoJobStarvesAndNothingIsComputedOverAndOver) {
  std::mt19937 random(1);
  const auto draw = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 40; ++trial) {
    Jobs jobs(
        {/*pages=*/20 + draw(100), 4, /*max_rows=*/draw(24), 64, 1, trial % 2 * (1 + draw(20))});
    for (uint64_t job = 0; job < 4; ++job) {
      jobs.scheduler.SetWeight(job, draw(4));
      jobs.Add(job, 5000, draw(4), draw(40), draw(40));
    }
    for (int round = 0; round < 2; ++round) {
      Jobs::Counts before = jobs.generated;
      jobs.Run(1000);
      for (uint64_t job = 0; job < 4; ++job) ASSERT_GT(jobs.generated[job], before[job]) << trial;
    }
    int64_t computed = 0;
    for (uint64_t job = 0; job < 4; ++job) computed += jobs.generated[job] + jobs.prefilled[job];
    ASSERT_LT(computed, 2 * jobs.scheduler.progress()) << trial;
  }
}

TEST(Shares, AJobPaysForAnEvictionOutOfItsOwnShare) {
  Jobs jobs({.pages = 100, .page_tokens = 10, .max_rows = 8, .prefill_tokens = 1000});
  jobs.scheduler.SetWeight(kLarge, 2);
  jobs.scheduler.SetWeight(kSmall, 10);
  jobs.Add(kLarge, 1, 4, /*prefix=*/20, /*tokens=*/100);
  jobs.Run(30);
  EXPECT_EQ(jobs.scheduler.progress(), 20 + 4 * 30);
  EXPECT_NEAR(jobs.scheduler.PriceOfPause(10, /*evicts=*/true), (20 + 4 * 30) * 2 / 10.0, 1e-9);
  EXPECT_NEAR(jobs.scheduler.PriceOfPause(10, /*evicts=*/false), 4 * 16 * 2 / 10.0, 1e-9);
  jobs.scheduler.EvictAll();
  jobs.Run(1);
  EXPECT_EQ(jobs.scheduler.progress(), 20 + 4 * 31);
}

}  // namespace
}  // namespace cohort
