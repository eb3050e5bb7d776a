#include "learner/cluster/rank_group.h"

#include <thread>

#include "absl/time/clock.h"
#include "runtime/base/version.h"
#include "runtime/rpc/failure.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

using Result = absl::StatusOr<v1::RankResult>;
using Interrupted = std::function<bool()>;
using Obey = std::function<Result(int rank, const v1::RankCommand&, const Interrupted&)>;

// Three ranks that do `work` on each command, each on a thread of its own.
class Ranks {
 public:
  explicit Ranks(const Obey& work, const Deadlines& deadlines = {})
      : group({.device = "cpu",
               .execute = [work](const v1::RankCommand& command,
                                 const Interrupted& stop) { return work(0, command, stop); },
               .memory = [] { return v1::MemoryUse(); }},
              3, deadlines) {
    for (const int rank : {1, 2}) {
      v1::RankHello hello;
      hello.set_rank(rank);
      hello.set_release(std::string(Version()));
      hello.set_device("cpu");
      EXPECT_OK(group.Join(hello, [=, this](const v1::RankCommand& command) {
        interrupted_[rank] = command.has_interrupt();
        if (command.has_interrupt()) return;
        threads_[rank].Run([=, this] {
          const Result result = work(rank, command, [&] { return interrupted_[rank].load(); });
          v1::RankReply reply;
          *reply.mutable_result() = result.value_or(v1::RankResult());
          if (!result.ok()) *reply.mutable_failed() = ToFailure(result.status());
          EXPECT_OK(group.Receive(rank, reply));
        });
      }));
    }
  }

  absl::Status Compute(const RankGroup::Stop& stop = {}) {
    v1::RankCommand command;
    command.mutable_compute();
    return group.RunOnAll(command, stop).status();
  }

  RankGroup group;

 private:
  std::atomic<bool> interrupted_[3] = {};
  ThreadPool threads_[3] = {ThreadPool(1), ThreadPool(1), ThreadPool(1)};
};

absl::Status Until(const Interrupted& interrupted) {
  while (!interrupted()) absl::SleepFor(absl::Milliseconds(1));
  return absl::CancelledError("interrupted");
}

TEST(RankGroupTest, EachCommandGetsItsOwnAnswersWhileTheGroupIsWatched) {
  Ranks ranks([](int rank, const v1::RankCommand& command, const Interrupted&) {
    v1::RankResult result;
    result.set_fingerprint(3 * command.update().number() + rank);
    return result;
  });
  const std::jthread monitor([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      v1::RankReply heartbeat;
      heartbeat.mutable_heartbeat();
      EXPECT_OK(ranks.group.Receive(1, heartbeat));
      v1::ClusterStatus status;
      ranks.group.Describe(status);
      EXPECT_EQ(status.ranks_size(), 3);
      absl::SleepFor(absl::Microseconds(50));
    }
  });
  ASSERT_OK(ranks.group.Connect({}));
  for (int number = 0; number < 300; ++number) {
    v1::RankCommand command;
    command.mutable_update()->set_number(number);
    const auto results = ranks.group.RunOnAll(command).value();
    for (int rank = 0; rank < 3; ++rank) ASSERT_EQ(results[rank].fingerprint(), 3 * number + rank);
  }
}

TEST(RankGroupTest, AFailureInterruptsTheOthersAndOnlyADeviceFaultBreaksTheGroup) {
  // A message that only mentions a GPU's error, as a reward's may, is not one.
  const absl::Status passing = Fault("CUDA error: in a reward");
  const absl::Status lasting = ExceptionToStatus(std::runtime_error("CUDA error: illegal address"));
  for (const absl::Status& cause : {passing, lasting}) {
    Ranks ranks([&](int rank, const v1::RankCommand&, const Interrupted& interrupted) {
      return rank == 2 ? cause : Until(interrupted);
    });
    EXPECT_EQ(ranks.Compute().message(), absl::StrCat("learner rank 2: ", cause.message()));
    EXPECT_EQ(absl::IsAborted(ranks.group.health()), cause == lasting);
  }
}

TEST(RankGroupTest, AStopEndsTheCommandAndLeavesTheGroupWhole) {
  Ranks ranks([](int, const v1::RankCommand&, const Interrupted& stop) { return Until(stop); });
  EXPECT_TRUE(absl::IsCancelled(ranks.Compute([&] { return ranks.group.health().ok(); })));
  EXPECT_OK(ranks.group.health());
}

TEST(RankGroupTest, ALostOrLateRankIsNamedAndRankZeroCanStillSave) {
  for (const bool lost : {true, false}) {
    std::atomic<bool> over = false;
    Ranks ranks(
        [&](int rank, const v1::RankCommand&, const Interrupted&) -> Result {
          if (rank == 1) return Until([&] { return over.load(); });
          return v1::RankResult();
        },
        {.compute = absl::Seconds(lost ? 60 : 1)});
    const std::jthread stream([&] {
      if (lost) ranks.group.Leave(1, "its connection closed");
    });
    EXPECT_EQ(ranks.Compute(),
              absl::AbortedError(lost ? "learner rank 1 was lost: its connection closed"
                                      : "learner rank 1 did not answer in 1s"));
    v1::RankCommand save;
    save.set_save_state("folder");
    EXPECT_OK(ranks.group.RunLocally(save));
    over = true;
  }
}

}  // namespace
}  // namespace cohort
