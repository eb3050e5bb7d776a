#include <gtest/gtest.h>

#include <numeric>

#include "runtime/base/thread_pool.h"
#include "runtime/rpc/live_stream.h"

namespace cohort {
namespace {

TEST(ThreadPoolRaceTest, TasksFromManyThreadsEachRunOnce) {
  std::vector<int> runs(400);
  ThreadPool pool(3);
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&, caller] {
      std::vector<std::future<int>> results;
      for (size_t i = caller; i < runs.size(); i += 4) {
        results.push_back(pool.Run([&, i] { return ++runs[i]; }));
      }
      for (auto& result : results) EXPECT_EQ(result.get(), 1);
    });
  }
  callers.clear();
  EXPECT_EQ(std::reduce(runs.begin(), runs.end()), 400);
}

// A stream and its call, whose peer sends back all but the heartbeats, which are -1.
class Echo {
 public:
  void Write(int message) {
    absl::MutexLock lock(&mutex_);
    if (message >= 0) messages_.push_back(message);
  }
  bool Read(int* message) {
    const auto woken = [this] { return cancelled_ || !messages_.empty(); };
    absl::MutexLock lock(&mutex_, absl::Condition(&woken));
    if (messages_.empty()) return false;
    *message = messages_.front();
    messages_.pop_front();
    return true;
  }
  void TryCancel() {
    absl::MutexLock lock(&mutex_);
    cancelled_ = true;
  }

 private:
  absl::Mutex mutex_;
  std::deque<int> messages_;
  bool cancelled_ = false;
};

TEST(LiveStreamRaceTest, KeepsEachSendersOrderAndThenGivesUpOnSilence) {
  constexpr int kSenders = 4;
  constexpr int kEach = 200;
  Echo echo;
  LiveStream<int, int> stream(&echo, &echo, absl::Seconds(1), [] { return -1; });
  std::vector<std::jthread> senders;
  for (int sender = 0; sender < kSenders; ++sender) {
    senders.emplace_back([&, sender] {
      for (int i = 0; i < kEach; ++i) stream.Send(sender * kEach + i);
    });
  }
  std::vector<int> received(kSenders);
  for (int message; stream.Read(&message);) EXPECT_EQ(message % kEach, received[message / kEach]++);
  EXPECT_EQ(received, std::vector(kSenders, kEach));
  EXPECT_TRUE(stream.timed_out());
}

}  // namespace
}  // namespace cohort
