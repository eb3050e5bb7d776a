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

// The workers' part in one run, as the leader sees it. It hands groups out, and out again when a
// worker is lost, also while the job's thread is busy with a step. Under tensor parallelism it
// makes each worker of several processes, which join a run together and are dropped together.
// Thread-safe.
class RunWorkers {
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
    v1::Usage usage;
  };

  // `lose_ranks` is called if shards in the learners' processes fall out of step.
  RunWorkers(uint64_t id, v1::StartRollout start, int vocabulary, const Deadlines& deadlines,
             std::function<void(absl::string_view)> lose_ranks);

  // These five are for the WorkerHub, as its own. Those that are in other processes begin to load
  // at InviteNew. End returns the workers that were dropped, with why.
  void Join(uint64_t worker, const v1::WorkerHello& hello,
            std::function<void(v1::LeaderMessage)> send);
  void InviteNew();
  absl::Status Receive(uint64_t worker, v1::WorkerMessage& message);
  void Leave(uint64_t worker, absl::string_view reason);
  std::map<uint64_t, absl::Status> End();

  // Once the learner has loaded. A worker in its process then sizes itself from what is left.
  void Admit(uint64_t fingerprint);

  std::vector<Member> Members() const;
  // The processes that have an adapter, have failed, or are left over. 0 until one is of use.
  int Answered() const;
  // Whether any worker is loading or working.
  bool AnyActive() const;
  // Whether one shares its device with a learner, in turns.
  bool AnyTakesTurns() const;
  int capacity() const;
  // Of the workers that have loaded. Where two differ, the earlier counts.
  std::map<std::string, std::string> KernelWinners() const;

  // A worker gets prompts once it has confirmed an adapter, and is dropped if it does not in time.
  void Announce(uint64_t worker, v1::AdapterNotice notice);
  // True once no confirmation is outstanding.
  bool AwaitAdapters(absl::Duration wait);

  // The job's claim on each worker, against the other jobs'.
  void SetWeight(double weight);
  // `due` has the groups, of these or of earlier ones, that the next learning waits for.
  void Submit(const Assignments& assignments, std::span<const uint64_t> due);
  // Returns early for a group or a new member. Fails if every worker has, or a group keeps being
  // lost.
  absl::StatusOr<News> Poll(absl::Duration wait);

  // Adds the groups that are out, also to each of `workers`. Leaves out those that are dropped.
  void Describe(v1::ClusterStatus& status, std::map<uint64_t, v1::WorkerStatus>& workers) const;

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
    int64_t generated_tokens = 0;
    int version = -1;
    std::optional<absl::Time> announced;  // While an adapter is unconfirmed.
    absl::Duration time_to_confirm;
    absl::Time last_progress;
  };
  struct Pending {
    std::shared_ptr<const v1::Assignment> assignment;
    int losses = 0;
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

  const uint64_t id_;
  const v1::StartRollout start_;
  const uint64_t model_files_;
  const int vocabulary_;
  const Deadlines deadlines_;
  const std::function<void(absl::string_view)> lose_ranks_;
  mutable absl::Mutex mutex_;
  std::map<uint64_t, Peer> peers_ ABSL_GUARDED_BY(mutex_);
  std::optional<uint64_t> fingerprint_ ABSL_GUARDED_BY(mutex_);
  Dispatcher dispatcher_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Pending> pending_ ABSL_GUARDED_BY(mutex_);
  News news_ ABSL_GUARDED_BY(mutex_);
  double weight_ ABSL_GUARDED_BY(mutex_) = start_.weight();
  bool new_member_ ABSL_GUARDED_BY(mutex_) = false;
  int shard_faults_ ABSL_GUARDED_BY(mutex_) = 0;  // Since a group last arrived.
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort
