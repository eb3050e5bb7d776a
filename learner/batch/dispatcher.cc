#include "learner/batch/dispatcher.h"

#include <string_view>
#include <tuple>

namespace cohort {

void Dispatcher::AddWorker(uint64_t worker, std::string name, int capacity) {
  workers_.try_emplace(worker, Worker{std::move(name), capacity});
}

std::vector<uint64_t> Dispatcher::RemoveWorker(uint64_t worker) {
  const auto removed = workers_.extract(worker);
  if (removed.empty()) return {};
  const std::set<uint64_t>& groups = removed.mapped().groups;
  waiting_.insert(groups.begin(), groups.end());
  return {groups.begin(), groups.end()};
}

std::map<uint64_t, std::vector<uint64_t>> Dispatcher::Dispatch() {
  std::map<uint64_t, std::vector<uint64_t>> given;
  if (waiting_.empty()) return given;
  std::set<std::tuple<size_t, std::string_view, uint64_t>> with_room;
  const auto offer = [&](uint64_t id, const Worker& worker) {
    if (std::ssize(worker.groups) >= worker.capacity) return;
    with_room.emplace(worker.groups.size(), worker.name, id);
  };
  for (const auto& [id, worker] : workers_) offer(id, worker);
  while (!waiting_.empty() && !with_room.empty()) {
    const uint64_t id = std::get<2>(with_room.extract(with_room.begin()).value());
    given[id].push_back(*waiting_.begin());
    Worker& worker = workers_.at(id);
    worker.groups.insert(waiting_.extract(waiting_.begin()));
    offer(id, worker);
  }
  return given;
}

bool Dispatcher::Complete(uint64_t worker, uint64_t group) {
  const auto found = workers_.find(worker);
  return found != workers_.end() && found->second.groups.erase(group) > 0;
}

int Dispatcher::GroupsOf(uint64_t worker) const {
  const auto found = workers_.find(worker);
  return found == workers_.end() ? 0 : static_cast<int>(found->second.groups.size());
}

int Dispatcher::capacity() const {
  int total = 0;
  for (const auto& [id, worker] : workers_) total += worker.capacity;
  return total;
}

}  // namespace cohort
