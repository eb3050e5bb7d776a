#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace cohort {

// Which worker has which group. Every group is waiting, or with exactly one worker, until it is
// done. Groups go out in the order of their ids.
class Dispatcher {
 public:
  // Ties between equally busy workers go by name, so that a split does not depend on who came
  // first.
  void AddWorker(uint64_t worker, std::string name, int capacity);
  // Its groups wait again. Returns them.
  std::vector<uint64_t> RemoveWorker(uint64_t worker);

  void AddGroup(uint64_t group) { waiting_.insert(group); }
  // Gives waiting groups to the least busy workers that have room. Returns each worker's new ones.
  std::map<uint64_t, std::vector<uint64_t>> Dispatch();
  // False if the worker does not have the group, as with a late duplicate.
  bool Complete(uint64_t worker, uint64_t group);

  int waiting() const { return static_cast<int>(waiting_.size()); }
  int GroupsOf(uint64_t worker) const;
  int capacity() const;

 private:
  struct Worker {
    std::string name;
    int capacity = 0;
    std::set<uint64_t> groups;
  };

  std::set<uint64_t> waiting_;
  std::map<uint64_t, Worker> workers_;
};

}  // namespace cohort
