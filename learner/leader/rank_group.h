#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/rank.pb.h"
#include "learner/leader/deadlines.h"
#include "runtime/base/thread_pool.h"

namespace grpc {
class Service;
}

namespace cohort {

// A process's own rank, as the code that holds no tensors sees it.
struct LocalRank {
  int rank = 0;
  std::string device;
  std::function<absl::StatusOr<v1::RankResult>(v1::RankCommand,
                                               const std::function<bool()>& interrupted)>
      execute;
  std::function<v1::MemoryUse()> memory;  // From any thread.
};

// The leader's hold on all ranks: its own on a thread, and the others through their streams.
//
// Once a rank is lost, or a collective fails, the group is broken for good and its calls fail with
// kAborted. A thread may then be stuck in the collective, so the process must end without
// destroying the group.
class RankGroup {
 public:
  using Stop = std::function<bool()>;

  RankGroup(LocalRank local, int size, const Deadlines& deadlines);
  ~RankGroup();

  grpc::Service* service();
  int size() const { return static_cast<int>(ranks_.size()); }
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

  // These two are thread-safe.
  absl::Status health() const;
  void Describe(v1::ClusterStatus& status) const;

 private:
  class Service;
  struct Rank {
    bool joined = false;
    std::function<void(v1::RankCommand)> send;  // While its stream is open.
    v1::RankStatus status;
    int unanswered = 0;
    absl::StatusOr<v1::RankResult> reply;
  };

  // The rest are called with the mutex held.
  void Send(int rank, v1::RankCommand command);
  void Interrupt();
  void Break(absl::string_view cause);
  absl::Status AwaitReplies(absl::Duration limit, bool collective, const Stop& stop);

  const LocalRank local_;
  const Deadlines deadlines_;
  const std::unique_ptr<Service> service_;
  mutable absl::Mutex mutex_;
  std::vector<Rank> ranks_;
  absl::Status health_;
  bool dismissed_ = false;
  std::atomic<bool> interrupted_ = false;
  ThreadPool executor_{1};
};

}  // namespace cohort
