#include "learner/cluster/adapter_sync.h"

#include <algorithm>
#include <set>

#include "runtime/base/status.h"

namespace cohort {

std::string AdapterSync::TransportOf(const RunWorkers::Member& member) const {
  // Shards that decode in the ranks' processes use NCCL there at any time.
  return member.gpu && ranks_.on_gpu() && !ranks_sum_ ? "nccl" : "tcp";
}

absl::StatusOr<std::map<uint64_t, std::string>> AdapterSync::OpenLinks(
    const std::vector<RunWorkers::Member>& members) {
  std::vector<int> links(ranks_.size());
  for (const auto& [worker, rank] : rank_of_worker_) ++links[rank];
  std::vector<v1::RankCommand> commands(ranks_.size());
  for (const RunWorkers::Member& member : members) {
    if (member.local || rank_of_worker_.contains(member.id)) continue;
    const auto rank = std::ranges::min_element(links) - links.begin();
    ++links[rank];
    rank_of_worker_[member.id] = static_cast<int>(rank);
    v1::OpenLinks& request = *commands[rank].mutable_open_links();
    (*request.mutable_transports())[member.id] = TransportOf(member);
  }
  ASSIGN_OR_RETURN(const auto results, job_.Run(std::move(commands)));
  std::map<uint64_t, std::string> tickets;
  for (const v1::RankResult& result : results) {
    tickets.insert(result.tickets().begin(), result.tickets().end());
  }
  return tickets;
}

absl::Status AdapterSync::Send(const std::vector<uint64_t>& workers) {
  std::set<uint64_t> live(workers.begin(), workers.end());
  for (const RunWorkers::Member& member : workers_.Members()) live.insert(member.id);
  std::vector<v1::RankCommand> commands(ranks_.size());
  for (const uint64_t worker : workers) {
    commands[rank_of_worker_.at(worker)].mutable_send_adapter()->add_workers(worker);
  }
  for (const auto& [worker, rank] : rank_of_worker_) {
    if (!live.contains(worker)) commands[rank].mutable_send_adapter();
  }
  std::erase_if(rank_of_worker_, [&](const auto& entry) { return !live.contains(entry.first); });
  for (const auto& [worker, rank] : rank_of_worker_) {
    if (!commands[rank].has_send_adapter()) continue;
    commands[rank].mutable_send_adapter()->add_live_workers(worker);
    commands[rank].mutable_send_adapter()->set_timeout_seconds(absl::ToDoubleSeconds(timeout_));
  }
  return job_.Run(std::move(commands)).status();
}

void AdapterSync::CloseLinks() {
  std::vector<v1::RankCommand> commands(ranks_.size());
  for (const auto& [worker, rank] : std::exchange(rank_of_worker_, {}))
    commands[rank].mutable_send_adapter();
  job_.Run(std::move(commands)).IgnoreError();  // The job's end closes them too.
}

absl::Status AdapterSync::Run(AdapterVersion adapter, const std::function<absl::Status()>& check) {
  std::vector<RunWorkers::Member> behind = workers_.Members();
  std::erase_if(behind,
                [&](const RunWorkers::Member& member) { return member.version == adapter.number; });
  if (behind.empty()) return absl::OkStatus();
  // One job's transfers at a time, as communicators that run at once on a device can deadlock.
  ASSIGN_OR_RETURN(const ClusterJob::Turn turn, job_.AwaitTurn(FairShare::Work::kBrief));
  ASSIGN_OR_RETURN(auto tickets, OpenLinks(behind));
  std::vector<uint64_t> workers;
  std::vector<int> queued(ranks_.size());
  for (const RunWorkers::Member& member : behind) {
    // A rank makes its NCCL transfers one by one, and no worker is blamed for those before its own.
    const bool waits = !member.local && TransportOf(member) == "nccl";
    const int turns = waits ? ++queued[rank_of_worker_.at(member.id)] : 1;
    v1::AdapterNotice notice;
    notice.set_version(adapter.number);
    notice.set_checksum(adapter.checksum);
    notice.set_ticket(tickets[member.id]);
    notice.set_timeout_seconds(absl::ToDoubleSeconds(turns * timeout_));
    workers_.Announce(member.id, std::move(notice));
    if (!member.local) workers.push_back(member.id);
  }
  RETURN_IF_ERROR(Send(workers));
  while (!workers_.AwaitAdapters(kPollInterval)) {
    if (absl::Status status = check(); !status.ok()) {
      CloseLinks();  // The next job's all-reduce would wait for them.
      return status;
    }
    // A transfer to a worker that is lost must make way for the others, and for the next
    // all-reduce.
    RETURN_IF_ERROR(Send({}));
  }
  return Send({});
}

}  // namespace cohort
