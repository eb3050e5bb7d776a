#include "rollout/worker/serve_runs.h"

#include <atomic>
#include <optional>
#include <thread>

#include "runtime/base/thread_pool.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

using testing::ElementsAre;
using testing::Pair;

// The leader's end of a stream, in place of a gRPC call and its context.
class FakeCall {
 public:
  bool Read(v1::LeaderMessage* message) {
    const auto woken = [this] { return cancelled_ || !to_worker_.empty(); };
    absl::MutexLock lock(&mutex_, absl::Condition(&woken));
    if (cancelled_) return false;
    *message = to_worker_.front();
    to_worker_.pop_front();
    return true;
  }
  void Write(const v1::WorkerMessage& message) {
    absl::MutexLock lock(&mutex_);
    if (message.has_adapter_received())
      receipts_[message.run()].push_back(message.adapter_received());
  }
  void TryCancel() {
    absl::MutexLock lock(&mutex_);
    cancelled_ = true;
  }

  void Tell(uint64_t run, const std::function<void(v1::LeaderMessage&)>& fill) {
    absl::MutexLock lock(&mutex_);
    to_worker_.emplace_back().set_run(run);
    fill(to_worker_.back());
  }
  void Start(uint64_t run) {
    Tell(run, [](auto& message) { message.mutable_start(); });
  }
  void End(uint64_t run) {
    Tell(run, [](auto& message) { message.set_end(true); });
  }
  void SendAdapter(uint64_t run, int version) {
    Tell(run, [&](auto& message) { message.mutable_adapter()->set_version(version); });
  }

  // The versions that each run has confirmed, once `run` has confirmed so many.
  std::map<uint64_t, std::vector<int>> Receipts(uint64_t run, size_t count) {
    const auto there = [&] { return receipts_.contains(run) && receipts_[run].size() >= count; };
    EXPECT_TRUE(mutex_.LockWhenWithTimeout(absl::Condition(&there), absl::Seconds(60)));
    const auto receipts = receipts_;
    mutex_.Unlock();
    return receipts;
  }

 private:
  absl::Mutex mutex_;
  std::deque<v1::LeaderMessage> to_worker_;
  std::map<uint64_t, std::vector<int>> receipts_;
  bool cancelled_ = false;
};

// Confirms adapters from a thread of its own, as a real run does.
class FakeRun : public WorkerRun {
 public:
  FakeRun(uint64_t id, LeaderStream& stream, WorkerState& state, std::optional<bool>& orderly)
      : id_(id), stream_(stream), state_(state), orderly_(orderly) {}
  ~FakeRun() override {
    thread_.Run([] {}).wait();
  }

  void Obey(v1::LeaderMessage message) override {
    thread_.Run([this, version = message.adapter().version()] {
      v1::WorkerStatus status;
      status.set_policy_version(version);
      state_.Report(status);
      v1::WorkerMessage receipt;
      receipt.set_run(id_);
      receipt.set_adapter_received(version);
      stream_.Send(receipt);
    });
  }
  void End(bool orderly) override { orderly_ = orderly_.value_or(orderly); }
  bool loading() const override { return false; }
  bool is_over() const override { return orderly_.has_value(); }

 private:
  const uint64_t id_;
  LeaderStream& stream_;
  WorkerState& state_;
  std::optional<bool>& orderly_;
  ThreadPool thread_{1};
};

class ServeRunsTest : public testing::Test {
 protected:
  void Serve(absl::Duration peer_timeout) {
    LeaderStream stream(&call_, &call_, peer_timeout, [] { return v1::WorkerMessage(); });
    const auto begin = [&](uint64_t id, const v1::StartRollout&) {
      return std::make_unique<FakeRun>(id, stream, state_, orderly_[id]);
    };
    ServeRuns(stream, state_, {begin, [this] { return stop_.load(); }, [this] { ++greetings_; }});
    timed_out_ = stream.timed_out();
  }

  FakeCall call_;
  WorkerState state_;
  std::atomic<bool> stop_ = false;
  // These are read once Serve has returned.
  std::map<uint64_t, std::optional<bool>> orderly_;
  int greetings_ = 0;
  bool timed_out_ = false;
};

TEST_F(ServeRunsTest, EachRunGetsItsOwnMessagesInOrder) {
  std::jthread worker([this] { Serve(absl::Hours(1)); });
  std::jthread probe([this](const std::stop_token& stop) {
    while (!stop.stop_requested()) EXPECT_EQ(state_.status().workers_size(), 1);
  });
  call_.SendAdapter(1, 9);  // Before the run's start, and so to nobody.
  call_.Start(1);
  call_.Start(2);
  for (const int version : {0, 1, 2}) {
    call_.SendAdapter(1, version);
    call_.SendAdapter(2, 10 + version);
  }
  call_.End(1);
  call_.SendAdapter(1, 3);
  call_.SendAdapter(2, 13);
  EXPECT_THAT(call_.Receipts(2, 4),
              ElementsAre(Pair(1, ElementsAre(0, 1, 2)), Pair(2, ElementsAre(10, 11, 12, 13))));
  EXPECT_EQ(state_.status().phase(), "generating");
  call_.TryCancel();
  worker.join();
  EXPECT_THAT(orderly_, ElementsAre(Pair(1, true), Pair(2, false)));
  EXPECT_EQ(greetings_, 1);
  EXPECT_FALSE(timed_out_);
}

TEST_F(ServeRunsTest, ASilentLeaderEndsTheRuns) {
  call_.Start(1);
  Serve(kHeartbeatInterval);
  EXPECT_TRUE(timed_out_);
  EXPECT_THAT(orderly_, ElementsAre(Pair(1, false)));
}

TEST_F(ServeRunsTest, AWorkerThatIsToStopBeginsNoRun) {
  stop_ = true;
  call_.Start(1);
  Serve(absl::Hours(1));
  EXPECT_TRUE(orderly_.empty());
}

TEST(WorkerState, KeepsTheFirstFaultOfTheDevice) {
  WorkerState state;
  std::jthread([&] { state.AddDeviceFault(absl::OkStatus()); }).join();
  ASSERT_OK(state.device_fault());
  state.AddDeviceFault(absl::InternalError("first"));
  const std::jthread later([&] { state.AddDeviceFault(absl::InternalError("second")); });
  EXPECT_EQ(state.device_fault().message(), "first");
}

}  // namespace
}  // namespace cohort
