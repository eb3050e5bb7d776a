#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "cohort/v1/rollout.pb.h"
#include "learner/batch/dispatcher.h"
#include "learner/cluster/deadlines.h"

namespace cohort {

using Assignments = std::vector<std::shared_ptr<const v1::Assignment>>;

// The leader's side of the workers' streams. It hands groups out, and out again when a worker is
// lost, also while the job's thread is busy with a step. Under tensor parallelism it makes each
// worker of several processes, which join a run together and are dropped together. Thread-safe.
class WorkerHub {
 public:
  // A worker that has loaded the run's model.
  struct Member {
    uint64_t id = 0;
    bool local = false;  // In a learner's process.
    bool gpu = false;
    int version = -1;
  };

  struct News {
    std::vector<v1::Group> groups;
    std::vector<std::string> warnings;
  };

  // `lose_ranks` is called if shards in the learners' processes fall out of step.
  explicit WorkerHub(const Deadlines& deadlines,
                     std::function<void(absl::string_view)> lose_ranks = {})
      : deadlines_(deadlines), lose_ranks_(std::move(lose_ranks)) {}

  // A worker's stream. `send` must not block, and is not called after Leave. Receive fails once the
  // worker is dropped, with what it should be told.
  absl::StatusOr<uint64_t> Join(const v1::WorkerHello& hello,
                                std::function<void(v1::LeaderMessage)> send);
  absl::Status Receive(uint64_t worker, v1::WorkerMessage& message);
  void Leave(uint64_t worker, absl::string_view reason);

  // Workers in other processes begin to load.
  void BeginRun(v1::StartRollout start, int vocabulary);
  // Once the learner has loaded. A worker in its process then sizes itself from what is left.
  void Admit(uint64_t fingerprint);
  void EndRun();

  std::vector<Member> Members() const;
  // The processes that have an adapter, have failed, or are left over. 0 until one is of use.
  int Answered() const;
  // Whether any worker is loading or working.
  bool AnyActive() const;
  int capacity() const;

  // A worker gets prompts once it has confirmed an adapter, and is dropped if it does not in time.
  void Announce(uint64_t worker, v1::AdapterNotice notice);
  // True once no confirmation is outstanding.
  bool AwaitAdapters(absl::Duration wait);

  // `due` has the groups, of these or of earlier ones, that the next learning waits for.
  void Submit(const Assignments& assignments, std::span<const uint64_t> due);
  // Returns early for a group or a new member. Fails if every worker has, or a group keeps being
  // lost.
  absl::StatusOr<News> Poll(absl::Duration wait);

  // Fills in the workers and the groups that are out. Returns when a worker last made progress.
  absl::Time Describe(v1::ClusterStatus& status) const;

 private:
  struct Peer {
    // kLoaded lasts until the worker's weights can be compared with the learner's. Only a worker's
    // first shard goes on from there.
    enum State { kIdle, kLoading, kLoaded, kMember, kFailed, kDropped };

    bool local() const { return hello.has_rank(); }

    uint64_t id = 0;
    v1::WorkerHello hello;
    std::function<void(v1::LeaderMessage)> send;
    State state = kIdle;
    absl::Status reason;           // For kFailed and kDropped.
    std::vector<uint64_t> shards;  // From kLoading on: the peers of its worker, in order.
    v1::WorkerReady ready;
    v1::WorkerStatus status;
    int version = -1;
    std::optional<absl::Time> announced;  // While an adapter is unconfirmed.
    absl::Duration time_to_confirm;
    absl::Time last_progress;
  };
  struct Pending {
    std::shared_ptr<const v1::Assignment> assignment;
    int losses = 0;
  };
  struct Run {
    v1::StartRollout start;
    int vocabulary = 0;
    std::optional<uint64_t> fingerprint;
    absl::Duration stall;
    Dispatcher dispatcher;
    std::map<uint64_t, Pending> pending;
    News news;
    bool new_member = false;
    int shard_faults = 0;  // Since a group last arrived.
    absl::Status failure;
  };

  void Tell(Peer& peer, v1::LeaderMessage message) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsActive(const Peer& peer) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  std::vector<Peer*> ShardsOf(Peer& peer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void InviteIdle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Invite(Peer& peer, int shard, const std::string& meeting)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Enlist(Peer& peer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Fail(Peer& peer, const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Verify(Peer& peer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Accept(Peer& peer, v1::Group& group) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Release(Peer& peer, absl::string_view reason) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Drop(Peer& peer, const absl::Status& reason) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EnforceDeadlines() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Dispatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Deadlines deadlines_;
  const std::function<void(absl::string_view)> lose_ranks_;
  mutable absl::Mutex mutex_;
  std::map<uint64_t, Peer> peers_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_peer_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t run_id_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<Run> run_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_progress_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace cohort
