#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace cohort {

// Which worker has which group. Every group is waiting, or with exactly one worker, until it is
// done. Groups are dealt in the order of their ids, in proportion to the workers' speeds. That is
// all while each can start what it gets, so a run's batches do not depend on timing. A group that
// has not started moves to a worker with room for it.
class Dispatcher {
 public:
  struct Traits {
    std::string name;  // Breaks ties, so that a split does not depend on who came first.
    int capacity = 1;
    double speed = 1;
    // It shares a GPU with a learner, so it is sent a group only once that is due.
    bool in_turn = false;
  };

  struct Orders {
    std::vector<uint64_t> groups;
    std::vector<uint64_t> recalled;  // To be answered with Returned.
  };

  void AddWorker(uint64_t worker, Traits traits);
  // Its groups wait again. Returns those that it had been sent.
  std::vector<uint64_t> RemoveWorker(uint64_t worker);

  void AddGroup(uint64_t group) { waiting_.insert(group); }
  // Nothing will be learned until the group is done.
  void MakeDue(uint64_t group);
  // What to tell each worker that has news.
  std::map<uint64_t, Orders> Dispatch();
  // False if the worker does not have the group, as with a late duplicate.
  bool Complete(uint64_t worker, uint64_t group);

  // As the worker stood when it had `received` groups.
  void Report(uint64_t worker, std::span<const uint64_t> queued, int room, int64_t received);
  void Returned(uint64_t worker, std::span<const uint64_t> groups);

  // Those that no worker has been sent.
  int waiting() const { return static_cast<int>(waiting_.size() + holder_.size()); }
  int GroupsOf(uint64_t worker) const;
  int capacity() const;

 private:
  struct Worker {
    int64_t room() const { return start_up_to - sent - promised; }

    Traits traits;
    std::set<uint64_t> groups;  // Those that it has been sent.
    std::set<uint64_t> held;    // Its share of those that are not due.
    std::set<uint64_t> queued;
    int64_t sent = 0;
    int64_t start_up_to = 0;  // What `sent` may reach before a group has to queue.
    int64_t promised = 0;
    // While a recall is out: for whom, and of how many.
    uint64_t recall_for = 0;
    int64_t recall_size = 0;
  };

  void Send(uint64_t worker, uint64_t group);
  void Deal();
  void TakeHeld();
  void Recall();
  void EndRecall(Worker& worker);

  std::set<uint64_t> waiting_, due_;
  std::map<uint64_t, uint64_t> holder_;  // By group, for those that are held.
  std::map<uint64_t, Worker> workers_;
  std::set<uint64_t> with_queue_;
  std::map<uint64_t, Orders> orders_;
};

}  // namespace cohort
