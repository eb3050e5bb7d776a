#include "learner/batch/dispatcher.h"

#include <algorithm>
#include <string_view>
#include <tuple>
#include <utility>

namespace cohort {

void Dispatcher::AddWorker(uint64_t worker, Traits traits) {
  workers_.try_emplace(worker, Worker{std::move(traits)});
}

std::vector<uint64_t> Dispatcher::RemoveWorker(uint64_t worker) {
  auto removed = workers_.extract(worker);
  if (removed.empty()) return {};
  Worker& gone = removed.mapped();
  EndRecall(gone);
  with_queue_.erase(worker);
  orders_.erase(worker);
  for (const uint64_t group : gone.held) holder_.erase(group);
  waiting_.merge(gone.held);
  waiting_.insert(gone.groups.begin(), gone.groups.end());
  return {gone.groups.begin(), gone.groups.end()};
}

void Dispatcher::MakeDue(uint64_t group) {
  due_.insert(group);
  if (holder_.contains(group)) Send(holder_.at(group), group);
}

void Dispatcher::Send(uint64_t id, uint64_t group) {
  if (const auto held = holder_.extract(group)) workers_.at(held.mapped()).held.erase(group);
  Worker& worker = workers_.at(id);
  worker.groups.insert(group);
  ++worker.sent;
  orders_[id].groups.push_back(group);
}

void Dispatcher::Deal() {
  if (waiting_.empty()) return;
  // By when each would finish one more.
  std::set<std::tuple<double, std::string_view, uint64_t>> with_room;
  const auto offer = [&](uint64_t id, const Worker& worker) {
    if (std::ssize(worker.groups) >= worker.traits.capacity) return;
    const auto load = static_cast<double>(worker.groups.size() + worker.held.size() + 1);
    with_room.emplace(load / worker.traits.speed, worker.traits.name, id);
  };
  for (const auto& [id, worker] : workers_) offer(id, worker);
  while (!waiting_.empty() && !with_room.empty()) {
    const uint64_t id = std::get<2>(with_room.extract(with_room.begin()).value());
    const uint64_t group = waiting_.extract(waiting_.begin()).value();
    Worker& worker = workers_.at(id);
    if (worker.traits.in_turn && !due_.contains(group)) {
      worker.held.insert(group);
      holder_[group] = id;
    } else {
      Send(id, group);
    }
    offer(id, worker);
  }
}

// While the learners compute, a worker of its own that runs out takes a share of what is held.
void Dispatcher::TakeHeld() {
  for (const auto& [id, worker] : workers_) {
    if (holder_.empty()) return;
    if (worker.traits.in_turn || !worker.groups.empty()) continue;
    const auto share = static_cast<int>((holder_.size() + workers_.size() - 1) / workers_.size());
    for (int count = std::min(share, worker.traits.capacity); count > 0; --count)
      Send(id, holder_.begin()->first);
  }
}

void Dispatcher::Recall() {
  for (auto& [id, taker] : workers_) {
    for (auto next = with_queue_.begin(); next != with_queue_.end() && taker.room() > 0;) {
      const uint64_t giver_id = *next++;
      Worker& giver = workers_.at(giver_id);
      if (giver.recall_size > 0) continue;
      // Half, since the giver's own rows come free too.
      const int64_t most = std::min<int64_t>(taker.room(), (giver.queued.size() + 1) / 2);
      std::vector<uint64_t> wanted;
      for (const uint64_t group : giver.queued) {
        if (std::ssize(wanted) < most && (!taker.traits.in_turn || due_.contains(group)))
          wanted.push_back(group);
      }
      if (wanted.empty()) continue;
      for (const uint64_t group : wanted) giver.queued.erase(group);
      if (giver.queued.empty()) with_queue_.erase(giver_id);
      giver.recall_for = id;
      giver.recall_size = std::ssize(wanted);
      taker.promised += giver.recall_size;
      orders_[giver_id].recalled = std::move(wanted);
    }
    if (with_queue_.empty()) return;
  }
}

std::map<uint64_t, Dispatcher::Orders> Dispatcher::Dispatch() {
  Deal();
  TakeHeld();
  Recall();
  return std::exchange(orders_, {});
}

bool Dispatcher::Complete(uint64_t worker, uint64_t group) {
  const auto found = workers_.find(worker);
  if (found == workers_.end() || found->second.groups.erase(group) == 0) return false;
  due_.erase(group);
  return true;
}

void Dispatcher::Report(uint64_t id, std::span<const uint64_t> queued, int room, int64_t received) {
  const auto found = workers_.find(id);
  if (found == workers_.end()) return;
  Worker& worker = found->second;
  worker.queued = {queued.begin(), queued.end()};
  worker.start_up_to = received + (queued.empty() ? room : 0);
  with_queue_.erase(id);
  if (!queued.empty()) with_queue_.insert(id);
}

void Dispatcher::EndRecall(Worker& worker) {
  if (const auto taker = workers_.find(worker.recall_for); taker != workers_.end())
    taker->second.promised -= worker.recall_size;
  worker.recall_size = 0;
}

void Dispatcher::Returned(uint64_t id, std::span<const uint64_t> groups) {
  const auto found = workers_.find(id);
  if (found == workers_.end() || found->second.recall_size == 0) return;
  Worker& giver = found->second;
  EndRecall(giver);
  const auto taker = workers_.find(giver.recall_for);
  for (const uint64_t group : groups) {
    if (giver.groups.erase(group) == 0) continue;
    const bool may_take =
        taker != workers_.end() && (!taker->second.traits.in_turn || due_.contains(group));
    may_take ? Send(taker->first, group) : AddGroup(group);
  }
}

int Dispatcher::GroupsOf(uint64_t worker) const {
  const auto found = workers_.find(worker);
  return found == workers_.end() ? 0 : static_cast<int>(found->second.groups.size());
}

int Dispatcher::capacity() const {
  int total = 0;
  for (const auto& [id, worker] : workers_) total += worker.traits.capacity;
  return total;
}

}  // namespace cohort
