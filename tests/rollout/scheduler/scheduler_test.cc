#include "rollout/scheduler/scheduler.h"

#include <map>
#include <random>

#include "tests/support/testing.h"

namespace cohort {
namespace {

// Plays the cache: every row must find its own earlier tokens and its prefix where it left them.
TEST(Scheduler, UnderPressureEverySampleEndsWithItsCacheIntact) {
  constexpr int kPage = 4;
  std::mt19937 random(1);
  int64_t preemptions = 0, looked_ahead = 0;
  for (int trial = 0; trial < 200; ++trial) {
    const Scheduler::Options options{12 + static_cast<int>(random() % 20), kPage,
                                     1 + static_cast<int>(random() % 12), 16,
                                     trial % 2 == 0 ? 1 : 8};
    Scheduler scheduler(options);
    std::map<uint64_t, std::vector<int>> lengths;
    for (uint64_t id = 1; id <= 8; ++id) {
      const auto prefix = static_cast<int>(random() % 20);
      ASSERT_TRUE(scheduler.Fits(prefix, 24));
      for (int sample = 0; sample < 4; ++sample)
        lengths[id].push_back(1 + static_cast<int>(random() % 24));
      scheduler.Add(id, prefix, /*max_tokens=*/24, 4);
    }
    std::map<int, std::tuple<uint64_t, int, int>> cache;
    const auto slot = [&](const std::vector<int32_t>& pages, int token) -> auto& {
      return cache[pages.at(token / kPage) * kPage + token % kPage];
    };
    for (int steps = 0; !scheduler.empty(); ++steps) {
      ASSERT_LT(steps, 8 * 4 * 24);
      const Scheduler::Step step = scheduler.Plan();
      ASSERT_FALSE(step.rows.empty());
      ASSERT_LE(std::ssize(step.rows), options.max_rows);
      for (const auto& [group, cache_prefix, resumed] : step.prefills) {
        for (int i = 0; cache_prefix && i < group->prefix_length; ++i)
          slot(group->prefix_pages, i) = {group->id, -1, i};
        for (const int index : resumed) {
          const Scheduler::Sample& sample = group->samples[index];
          for (int i = 0; i < sample.generated; ++i) slot(sample.pages, i) = {group->id, index, i};
        }
      }
      for (const auto& [group, index] : step.rows) {
        const Scheduler::Sample& sample = group->samples[index];
        for (int i = sample.generated; i < std::min(sample.generated + step.steps, 24); ++i)
          slot(sample.pages, i) = {group->id, index, i};
      }
      for (const auto& [group, index] : step.rows) {
        const Scheduler::Sample& sample = group->samples[index];
        for (int i = 0; i < group->prefix_length; ++i)
          ASSERT_EQ(slot(group->prefix_pages, i), std::tuple(group->id, -1, i));
        for (int i = 0; i <= sample.generated; ++i)
          ASSERT_EQ(slot(sample.pages, i), std::tuple(group->id, index, i));
      }
      for (const Scheduler::Row& row : step.rows) {
        const uint64_t id = row.group->id;
        bool ends = false;
        for (int i = 0; i < step.steps && !ends; ++i) {
          ends = row.group->samples[row.sample].generated + 1 == lengths.at(id)[row.sample];
          if (scheduler.Advance(row, ends)) lengths.erase(id);
        }
      }
      looked_ahead += step.steps > 1;
    }
    EXPECT_TRUE(lengths.empty());
    EXPECT_EQ(scheduler.cache_use(), 0);
    preemptions += scheduler.preemptions();
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(looked_ahead, 100);
}

TEST(Scheduler, APromptIsPrefilledOnceAndLongPromptsDoNotStallDecoding) {
  Scheduler scheduler({.pages = 100, .page_tokens = 32, .max_rows = 64, .prefill_tokens = 100});
  for (uint64_t id = 1; id <= 3; ++id) scheduler.Add(id, 100, /*max_tokens=*/32, 8);
  for (const auto& [prefills, rows] : {std::pair(1, 8), {1, 16}, {1, 24}, {0, 24}}) {
    const Scheduler::Step step = scheduler.Plan();
    EXPECT_EQ(std::ssize(step.prefills), prefills);
    EXPECT_EQ(std::ssize(step.rows), rows);
    for (const Scheduler::Row& row : step.rows) scheduler.Advance(row, false);
  }
}

}  // namespace
}  // namespace cohort
