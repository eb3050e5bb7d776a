#include "rollout/scheduler/scheduler.h"

#include <cmath>
#include <map>
#include <random>
#include <set>

#include "tests/support/testing.h"

namespace cohort {
namespace {

// Plays the cache: every row must find its own earlier tokens and its prefix where it left them.
TEST(Scheduler, UnderPressureEverySampleEndsWithItsCacheIntact) {
  constexpr int kPage = 4;
  std::mt19937 random(1);
  int64_t preemptions = 0, looked_ahead = 0;
  for (int trial = 0; trial < 400; ++trial) {
    const Scheduler::Options options{12 + static_cast<int>(random() % 20), kPage,
                                     1 + static_cast<int>(random() % 12), 16,
                                     trial % 2 == 0 ? 1 : 8};
    Scheduler scheduler(options);
    std::map<uint64_t, std::vector<int>> lengths;
    const int jobs = 1 + trial % 3;
    for (int job = 0; job < jobs; ++job) scheduler.SetWeight(job, std::pow(10, random() % 3));
    uint64_t arrived = 0;
    const auto arrive = [&](uint64_t id) {
      const auto prefix = static_cast<int>(random() % 20);
      ASSERT_TRUE(scheduler.Fits(prefix, 24));
      for (int sample = 0; sample < 4; ++sample)
        lengths[id].push_back(1 + static_cast<int>(random() % 24));
      scheduler.Add(id, prefix, /*max_tokens=*/24, 4, id % jobs);
    };
    std::map<int, std::tuple<uint64_t, int, int>> cache;
    const auto slot = [&](const std::vector<int32_t>& pages, int token) -> auto& {
      return cache[pages.at(token / kPage) * kPage + token % kPage];
    };
    for (int steps = 0; !scheduler.empty() || arrived < 8; ++steps) {
      while (arrived < 8 && (scheduler.empty() || random() % 3 == 0)) arrive(++arrived);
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

// Episodes of three turns, whose tools take a random time, and whose history sometimes changes.
class Episodes {
 public:
  static constexpr int kPage = 4, kPrefix = 6, kGroups = 4, kSamples = 3;

  Episodes(int pages, int states, std::mt19937& random, int jobs = 1, int rows = 12)
      : scheduler_({pages, kPage, rows, 16, /*most_steps=*/4, states}),
        recurrent_(states > 0),
        random_(random) {
    for (int id = 0; id < kGroups; ++id) scheduler_.AddEpisodes(id, kPrefix, kSamples, id % jobs);
    scheduler_.SetWeight(0, 3);
  }

  void Run() {
    for (int tick = 0; !scheduler_.empty() && !testing::Test::HasFailure(); ++tick) {
      ASSERT_LT(tick, 5000);
      for (int index = 0; index < std::ssize(episodes_); ++index) ReturnFromTool(index);
      const Scheduler::Step step = scheduler_.Plan();
      ASSERT_EQ(step.rows.empty(), !scheduler_.has_work());
      for (const Scheduler::Prefill& prefill : step.prefills) Prefill(prefill);
      for (const Scheduler::Row& row : step.rows) Decode(row, step.steps);
    }
    EXPECT_EQ(scheduler_.cache_use(), 0);
  }

  int prefilled_twice() const { return prefilled_twice_; }

 private:
  struct Episode {
    std::vector<int> tokens;  // No two are equal.
    int turns = 0;
    int wait = 0;  // Ticks until its tool returns. Negative if it waits for none.
    int end = 0;
  };

  Episode& Of(const Scheduler::Group& group, int sample) {
    return episodes_[group.id * kSamples + sample];
  }
  int& Slot(const std::vector<int32_t>& pages, int row) {
    return cache_[pages.at(row / kPage) * kPage + row % kPage];
  }
  int Draw(int below) { return static_cast<int>(random_() % below); }

  void ReturnFromTool(int index) {
    Episode& episode = episodes_[index];
    if (episode.wait-- != 0) return;
    if (episode.turns++ == 3) {
      scheduler_.Finish(index / kSamples, index % kSamples);
      return;
    }
    auto length = static_cast<int>(episode.tokens.size());
    const int unchanged = Draw(4) == 0 ? Draw(length + 1) : length;
    length = unchanged + Draw(6);
    episode.tokens.resize(unchanged);
    while (std::ssize(episode.tokens) < length) episode.tokens.push_back(++last_token_);
    episode.end = length + 1 + Draw(6);
    scheduler_.Resume(index / kSamples, index % kSamples, length, unchanged, episode.end + 1);
  }

  void Prefill(const Scheduler::Prefill& prefill) {
    const Scheduler::Group& group = *prefill.group;
    for (int row = 0; prefill.cache_prefix && row < kPrefix; ++row)
      Slot(group.prefix_pages, row) = -static_cast<int>(group.id);
    if (prefill.cache_prefix) states_[group.prefix_state] = {-static_cast<int>(group.id)};
    for (const int index : prefill.resumed) {
      const Scheduler::Sample& sample = group.samples[index];
      std::vector<int> state = states_[sample.cached > 0 ? sample.state_slot : group.prefix_state];
      for (int row = sample.cached; row < sample.generated; ++row) {
        const int token = Slot(sample.pages, row) = Of(group, index).tokens.at(row);
        prefilled_twice_ += !computed_.insert(token).second;
        state.push_back(token);
      }
      states_[sample.state_slot] = state;
    }
  }

  void Decode(const Scheduler::Row& row, int steps) {
    const Scheduler::Sample& sample = row.group->samples[row.sample];
    Episode& episode = Of(*row.group, row.sample);
    for (int i = 0; i < kPrefix; ++i)
      ASSERT_EQ(Slot(row.group->prefix_pages, i), -static_cast<int>(row.group->id));
    for (int i = 0; i < sample.generated; ++i) ASSERT_EQ(Slot(sample.pages, i), episode.tokens[i]);
    if (recurrent_) {
      std::vector<int> expected = {-static_cast<int>(row.group->id)};
      expected.insert(expected.end(), episode.tokens.begin(), episode.tokens.end());
      ASSERT_EQ(states_[sample.generated > 0 ? sample.state_slot : row.group->prefix_state],
                expected);
      // The state takes every step, even past the end of the turn.
      for (int step = 1; step <= steps; ++step) expected.push_back(last_token_ + step);
      states_[sample.state_slot] = expected;
    }
    for (int step = 0; step < steps; ++step) {
      Slot(sample.pages, sample.generated) = episode.tokens.emplace_back(++last_token_);
      computed_.insert(last_token_);
      const bool ends = std::ssize(episode.tokens) == episode.end;
      scheduler_.Advance(row, ends);
      if (!ends) continue;
      episode.wait = Draw(10);
      return;
    }
  }

  Scheduler scheduler_;
  const bool recurrent_;
  std::mt19937& random_;
  std::vector<Episode> episodes_ = std::vector<Episode>(size_t{kGroups} * kSamples);
  std::map<int, int> cache_;
  std::map<int, std::vector<int>> states_;  // The rows that each has taken in.
  std::set<int> computed_;
  int last_token_ = 0;
  int prefilled_twice_ = 0;
};

TEST(Scheduler, AnEpisodeKeepsItsCacheBetweenTurnsUnlessPagesAreShort) {
  std::mt19937 random(1);
  int under_pressure = 0;
  for (int trial = 0; trial < 200; ++trial) {
    Episodes roomy(/*pages=*/200, 0, random), tight(/*pages=*/11 + trial % 30, 0, random);
    roomy.Run();
    tight.Run();
    ASSERT_EQ(roomy.prefilled_twice(), 0);
    under_pressure += tight.prefilled_twice() > 0;
  }
  EXPECT_GT(under_pressure, 100);
}

TEST(Scheduler, AStateHoldsJustTheRowsBeforeTheNextHoweverFewSlotsThereAre) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial)
    Episodes(/*pages=*/11 + trial % 60, /*states=*/2 + trial % 17, random).Run();
}

TEST(Scheduler, EpisodesThatGiveWayToOtherJobsKeepTheirRowsAndStates) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 400; ++trial) {
    const int states = trial % 2 == 0 ? 0 : 2 + trial % 17;
    Episodes(/*pages=*/11 + trial % 59, states, random, /*jobs=*/2 + trial % 3, 1 + trial % 7)
        .Run();
  }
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
