#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "cohort/v1/rollout.pb.h"
#include "learner/batch/dispatcher.h"
#include "learner/leader/deadlines.h"

namespace grpc {
class Service;
}

namespace cohort {

using Assignments = std::vector<std::shared_ptr<const v1::Assignment>>;

// The leader's side of the workers' streams. It hands groups out, and out again when a worker is
// lost, also while the job's thread is busy with a step. Thread-safe.
class WorkerHub {
 public:
  // A worker that has loaded the run's model.
  struct Member {
    uint64_t id = 0;
    bool local = false;  // In this process.
    bool gpu = false;
    int version = -1;
  };

  struct News {
    std::vector<v1::Group> groups;
    std::vector<std::string> warnings;
  };

  explicit WorkerHub(const Deadlines& deadlines);
  ~WorkerHub();

  grpc::Service* service();

  // Workers in other processes begin to load.
  void BeginRun(v1::StartRollout start, int vocabulary);
  // Once the learner has loaded. A worker in this process then sizes itself from what is left.
  void Admit(uint64_t fingerprint);
  void EndRun();

  std::vector<Member> Members() const;
  // Workers that have an adapter, or that have failed.
  int Answered() const;
  // Whether any worker is loading or working.
  bool Staffed() const;
  int capacity() const;

  // A worker gets prompts once it has confirmed an adapter, and is dropped if it does not in time.
  void Announce(uint64_t worker, v1::AdapterNotice notice);
  // True once no confirmation is outstanding.
  bool AwaitAdapters(absl::Duration wait);

  void Submit(const Assignments& assignments);
  // Returns early for a group or a new member. Fails if every worker has, or a group keeps being
  // lost.
  absl::StatusOr<News> Poll(absl::Duration wait);

  // Fills in the workers and the groups that are out. Returns when a worker last made progress.
  absl::Time Describe(v1::ClusterStatus& status) const;

 private:
  class Service;
  struct Peer;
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
    absl::Status failure;
  };

  void Join(Peer& peer);
  // Fails once the worker is dropped, with what it should be told.
  absl::Status Receive(Peer& peer, v1::WorkerMessage& message);
  void Leave(Peer& peer, absl::string_view reason);

  // The rest are called with the mutex held.
  void Tell(Peer& peer, v1::LeaderMessage message) const;
  void Invite(Peer& peer);
  void Verify(Peer& peer);
  void Accept(Peer& peer, v1::Group& group);
  void Release(Peer& peer, absl::string_view reason);
  void Drop(Peer& peer, absl::Status reason);
  void EnforceDeadlines();
  void Dispatch();

  const Deadlines deadlines_;
  const std::unique_ptr<Service> service_;
  mutable absl::Mutex mutex_;
  std::map<uint64_t, Peer*> peers_;
  uint64_t last_peer_ = 0;
  uint64_t run_id_ = 0;
  std::optional<Run> run_;
  int unconfirmed_ = 0;
  absl::Time last_progress_ = absl::InfinitePast();
};

}  // namespace cohort
