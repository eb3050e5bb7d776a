#include "learner/cluster/worker_hub.h"

#include <atomic>
#include <thread>

#include "absl/time/clock.h"
#include "runtime/base/thread_pool.h"
#include "runtime/rpc/failure.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

constexpr uint64_t kFingerprint = 7;
constexpr int kVocabulary = 10;

// Answers the leader on a thread of its own, as a worker's stream does.
class FakeWorker {
 public:
  struct Habits {
    uint64_t fingerprint = kFingerprint;
    int groups = INT_MAX;  // It falls silent after so many.
    int token = 1;
    bool confirms = true;
    absl::Status load;
  };

  FakeWorker(WorkerHub& hub, const Habits& habits) : hub_(hub), habits_(habits) {
    v1::WorkerHello hello;
    hello.set_protocol(v1::PROTOCOL_CURRENT);
    hello.set_name("fake");
    const auto send = [this](v1::LeaderMessage in) { stream_.Run([this, in] { Answer(in); }); };
    stream_.Run([=, this] { id_ = hub_.Join(hello, send).value(); }).wait();
  }
  ~FakeWorker() {
    stream_.Run([this] { hub_.Leave(std::exchange(id_, 0), "it left"); }).wait();
  }

  // Returns once it has answered what it has been sent.
  void CatchUp() {
    stream_.Run([] {}).wait();
  }

 private:
  void Answer(const v1::LeaderMessage& in) {
    if (id_ == 0) return;
    v1::WorkerMessage out;
    out.set_run(in.run());
    if (in.has_start()) {
      out.mutable_ready()->set_fingerprint(habits_.fingerprint);
      out.mutable_ready()->set_capacity(2);
      if (!habits_.load.ok()) *out.mutable_failed() = ToFailure(habits_.load);
    }
    if (in.has_adapter() && habits_.confirms) out.set_adapter_received(in.adapter().version());
    hub_.Receive(id_, out).IgnoreError();
    for (const v1::Assignment& assignment : in.assignments().groups()) {
      if (habits_.groups-- <= 0) continue;
      out.mutable_group()->Clear();
      out.mutable_group()->set_id(assignment.id());
      v1::Sample& sample = *out.mutable_group()->add_samples();
      sample.add_token_ids(habits_.token);
      sample.add_logprobs(-1);
      hub_.Receive(id_, out).IgnoreError();
    }
  }

  WorkerHub& hub_;
  Habits habits_;
  uint64_t id_ = 0;
  ThreadPool stream_{1};
};

// The leader's thread: it hands `groups` out, takes new workers in, and waits for all of them.
struct Outcome {
  absl::Status status;
  std::multiset<uint64_t> ids;
  std::string warnings;
};

Outcome Lead(WorkerHub& hub, int groups, const std::function<void(const Outcome&)>& between = {}) {
  static std::atomic<uint64_t> last_run = 0;
  const uint64_t id = ++last_run;
  RunWorkers& run = hub.BeginRun(id, {}, kVocabulary);
  run.Admit(kFingerprint);
  for (int group = 1; group <= groups; ++group) {
    auto assignment = std::make_shared<v1::Assignment>();
    assignment->set_id(group);
    assignment->mutable_sampling()->set_samples(1);
    assignment->mutable_sampling()->set_max_tokens(1);
    run.Submit({assignment}, {});
  }
  Outcome outcome;
  const absl::Time deadline = absl::Now() + absl::Seconds(60);
  while (std::ssize(outcome.ids) < groups && absl::Now() < deadline) {
    const absl::StatusOr<RunWorkers::News> news = run.Poll(absl::Milliseconds(1));
    outcome.status = news.status();
    if (!news.ok()) break;
    for (const v1::Group& group : news->groups) outcome.ids.insert(group.id());
    for (const std::string& warning : news->warnings) outcome.warnings += warning;
    v1::AdapterNotice notice;
    notice.set_timeout_seconds(1);
    for (const RunWorkers::Member& member : run.Members()) {
      if (member.version < 0) run.Announce(member.id, notice);
    }
    while (!run.AwaitAdapters(absl::Milliseconds(1))) {
    }
    if (between) between(outcome);
  }
  hub.EndRun(id);
  return outcome;
}

void ExpectEachOnce(const Outcome& outcome, int groups) {
  EXPECT_OK(outcome.status);
  EXPECT_EQ(outcome.ids.size(), groups);
  for (int id = 1; id <= groups; ++id) EXPECT_EQ(outcome.ids.count(id), 1) << id;
}

TEST(WorkerHubTest, EachGroupOfEachRunArrivesOnceWhileWorkersComeAndGoAndAreWatched) {
  WorkerHub hub({});
  FakeWorker steady(hub, {});
  std::vector<std::jthread> others;
  for (int i = 0; i < 2; ++i) {
    others.emplace_back([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        steady.CatchUp();  // A group that is lost with one worker after another fails its run.
        const FakeWorker passing(hub, {.groups = 3});
        absl::SleepFor(absl::Milliseconds(3));
        v1::ClusterStatus status;
        hub.Describe(status);
        EXPECT_GE(status.workers_size(), 2);
      }
    });
  }
  std::vector<std::jthread> jobs;
  for (int job = 0; job < 2; ++job) {
    jobs.emplace_back([&] {
      for (int run = 0; run < 2; ++run) ExpectEachOnce(Lead(hub, 1000), 1000);
    });
  }
}

TEST(WorkerHubTest, AWorkerThatCannotBeTrustedIsDroppedAndAnotherDoesItsWork) {
  const std::pair<FakeWorker::Habits, const char*> cases[] = {
      {{.fingerprint = kFingerprint + 1}, "has other base weights"},
      {{.groups = 1}, "made no progress in 1s"},
      {{.token = kVocabulary}, "sent a malformed group"},
      {{.confirms = false}, "did not confirm the adapter in 1s"}};
  for (const auto& [habits, reason] : cases) {
    WorkerHub hub({.stall = absl::Seconds(1)});
    const FakeWorker bad(hub, habits);
    std::optional<FakeWorker> good;
    const Outcome outcome = Lead(hub, 5, [&](const Outcome& so_far) {
      if (!so_far.warnings.empty() && !good) good.emplace(hub, FakeWorker::Habits());
    });
    ExpectEachOnce(outcome, 5);
    EXPECT_THAT(outcome.warnings, testing::HasSubstr(reason));
  }
}

TEST(WorkerHubTest, ARunFailsWithTheCauseOnceEveryWorkerHas) {
  WorkerHub hub({});
  const FakeWorker worker(hub, {.load = InputError("no such model")});
  EXPECT_EQ(Lead(hub, 1).status, InputError("fake: no such model"));
}

TEST(WorkerHubTest, APromptThatKeepsEndingWorkersFailsTheRun) {
  WorkerHub hub({});
  std::optional<FakeWorker> worker;
  const Outcome outcome = Lead(hub, 1, [&](const Outcome&) {
    v1::ClusterStatus status;
    hub.Describe(status);
    if (!worker || status.groups_generating() == 1)
      worker.emplace(hub, FakeWorker::Habits{.groups = 0});
  });
  EXPECT_THAT(std::string(outcome.status.message()), testing::HasSubstr("8 workers were lost"));
}

}  // namespace
}  // namespace cohort
