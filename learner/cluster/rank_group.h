#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/rank.pb.h"
#include "learner/cluster/deadlines.h"
#include "runtime/base/thread_pool.h"

namespace cohort {

// A process's own rank, as the code that holds no tensors sees it.
struct LocalRank {
  int rank = 0;
  std::string device;
  double speed = 1;
  std::function<absl::StatusOr<v1::RankResult>(v1::RankCommand,
                                               const std::function<bool()>& interrupted)>
      execute;
  std::function<v1::MemoryUse()> memory;  // From any thread.
};

// The leader's hold on all ranks: its own on a thread, and the others through their streams. One
// thread at a time may give commands.
//
// Once a rank is lost, or a collective fails, the group is broken for good and its calls fail with
// kAborted. A thread may then be stuck in the collective, so the process must end without
// destroying the group.
class RankGroup {
 public:
  using Stop = std::function<bool()>;

  RankGroup(LocalRank local, int size, const Deadlines& deadlines);

  int size() const { return size_; }
  bool on_gpu() const { return local_.device != "cpu"; }

  // Waits for all ranks to join, and forms their collective.
  absl::Status Connect(const Stop& stop);

  // Gives each rank its command, and waits for all. A command of no kind is not sent. If `stop`
  // turns true, the ranks are interrupted.
  absl::StatusOr<std::vector<v1::RankResult>> Run(std::vector<v1::RankCommand> commands,
                                                  const Stop& stop = {});
  absl::StatusOr<std::vector<v1::RankResult>> RunOnAll(const v1::RankCommand& command,
                                                       const Stop& stop = {});
  // Works in a broken group too, unless the local rank is stuck.
  absl::Status RunLocally(v1::RankCommand command);

  // Tells the other ranks to exit with this status, and gives them a moment to hear it.
  void Dismiss(const absl::Status& status);

  // The rest is thread-safe.
  absl::Status health() const;
  // Of a rank that has joined.
  double SpeedOf(int rank) const;
  void Abandon(absl::string_view cause);
  void Describe(v1::ClusterStatus& status) const;

  // Another rank's stream. `send` must not block, and is not called after Leave.
  absl::StatusOr<int> Join(const v1::RankHello& hello, std::function<void(v1::RankCommand)> send);
  absl::Status Receive(int index, const v1::RankReply& reply);
  void Leave(int rank, absl::string_view reason);

 private:
  struct Rank {
    bool joined = false;
    double speed = 1;
    std::function<void(v1::RankCommand)> send;  // While its stream is open.
    v1::RankStatus status;
    int unanswered = 0;
    absl::StatusOr<v1::RankResult> reply;
  };

  void Send(int rank, v1::RankCommand command) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Interrupt() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Break(absl::string_view cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Calls `stop` without the mutex, since it may ask for the group's health.
  bool StopRequested(const Stop& stop) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status AwaitReplies(absl::Duration limit, bool collective, const Stop& stop)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const LocalRank local_;
  const int size_;
  const Deadlines deadlines_;
  mutable absl::Mutex mutex_;
  std::vector<Rank> ranks_ ABSL_GUARDED_BY(mutex_);
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
  bool dismissed_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<bool> interrupted_ = false;
  ThreadPool executor_{1};
};

}  // namespace cohort
