#include "learner/batch/dispatcher.h"

#include <random>

#include "tests/support/testing.h"

namespace cohort {
namespace {

using Ids = std::vector<uint64_t>;
using Sent = std::map<uint64_t, Ids>;

Sent SentBy(Dispatcher& dispatcher) {
  Sent sent;
  for (const auto& [worker, orders] : dispatcher.Dispatch()) {
    if (!orders.groups.empty()) sent[worker] = orders.groups;
  }
  return sent;
}

void AddGroups(Dispatcher& dispatcher, uint64_t count) {
  for (uint64_t group = 1; group <= count; ++group) dispatcher.AddGroup(group);
}

TEST(Dispatcher, GivesALostWorkersGroupsOutAgainAndIgnoresItsLateAnswer) {
  Dispatcher dispatcher;
  dispatcher.AddWorker(7, {"b", 2});
  dispatcher.AddWorker(9, {"a", 2});
  AddGroups(dispatcher, 5);
  EXPECT_EQ(SentBy(dispatcher), (Sent{{7, {2, 4}}, {9, {1, 3}}}));
  EXPECT_EQ(SentBy(dispatcher), Sent());

  EXPECT_EQ(dispatcher.RemoveWorker(9), (Ids{1, 3}));
  EXPECT_FALSE(dispatcher.Complete(9, 1));
  EXPECT_FALSE(dispatcher.Complete(7, 1));
  EXPECT_TRUE(dispatcher.Complete(7, 2));
  EXPECT_FALSE(dispatcher.Complete(7, 2));
  EXPECT_EQ(SentBy(dispatcher), (Sent{{7, {1}}}));
  EXPECT_EQ(dispatcher.waiting(), 2);
}

TEST(Dispatcher, DealsInProportionToSpeed) {
  Dispatcher dispatcher;
  dispatcher.AddWorker(1, {"a", 99, /*speed=*/1e12});
  dispatcher.AddWorker(2, {"b", 99, /*speed=*/3e12});
  AddGroups(dispatcher, 16);
  EXPECT_EQ(SentBy(dispatcher).at(2).size(), 12);
}

TEST(Dispatcher, AWorkerInTurnsGetsOnlyWhatIsDueAndAnIdleOneTakesTheRest) {
  Dispatcher dispatcher;
  dispatcher.AddWorker(1, {"a", 9, 1, /*in_turn=*/true});
  dispatcher.AddWorker(2, {"b", 9});
  AddGroups(dispatcher, 6);
  dispatcher.MakeDue(1);
  EXPECT_EQ(SentBy(dispatcher), (Sent{{1, {1}}, {2, {2, 4, 6}}}));
  for (const uint64_t group : {2, 4, 6}) dispatcher.Complete(2, group);
  EXPECT_EQ(SentBy(dispatcher), (Sent{{2, {3}}}));
  dispatcher.MakeDue(3);
  dispatcher.MakeDue(5);
  EXPECT_EQ(SentBy(dispatcher), (Sent{{1, {5}}}));
}

// Each worker runs two groups at once. Returns when all are done.
int Simulate(const std::vector<int>& lengths, int count, bool reports) {
  struct Worker {
    std::map<uint64_t, int> running;
    Ids queued;
    int64_t received = 0;
  };
  Dispatcher dispatcher;
  std::vector<Worker> workers(count + 1);
  for (int id = 1; id <= count; ++id) dispatcher.AddWorker(id, {std::to_string(id), 999});
  AddGroups(dispatcher, lengths.size());
  size_t done = 0;
  for (int time = 1;; ++time) {
    for (const auto& [id, orders] : dispatcher.Dispatch()) {
      Ids returned;
      for (const uint64_t group : orders.recalled) {
        if (std::erase(workers[id].queued, group) > 0) returned.push_back(group);
      }
      if (!orders.recalled.empty()) dispatcher.Returned(id, returned);
      std::ranges::copy(orders.groups, std::back_inserter(workers[id].queued));
      workers[id].received += std::ssize(orders.groups);
    }
    for (int id = 1; id <= count; ++id) {
      auto& [running, queued, received] = workers[id];
      for (; running.size() < 2 && !queued.empty(); queued.erase(queued.begin()))
        running[queued[0]] = time + lengths[queued[0] - 1];
      if (reports) dispatcher.Report(id, queued, 2 - static_cast<int>(running.size()), received);
      done += std::erase_if(running, [&](const auto& group) {
        return group.second == time && dispatcher.Complete(id, group.first);
      });
    }
    if (done == lengths.size() || time == 1'000'000) return time;
  }
}

TEST(Dispatcher, NoWorkerSitsIdleWhileAnotherHasAQueue) {
  std::mt19937 random(1);
  int dealt_once = 0, moved = 0;
  for (int trial = 0; trial < 20; ++trial) {
    const int workers = 2 + trial % 5;
    std::vector<int> lengths(size_t{12} * workers);
    double total = 0;
    for (int& length : lengths) total += length = random() % 8 == 0 ? 1000 : 100;
    const int time = Simulate(lengths, workers, /*reports=*/true);
    // The bound of any schedule that never idles, with a little for the messages.
    EXPECT_LE(time, total / (2 * workers) + 1000 + 20) << trial;
    moved += time;
    dealt_once += Simulate(lengths, workers, /*reports=*/false);
  }
  EXPECT_LT(moved, 0.95 * dealt_once);
}

}  // namespace
}  // namespace cohort
