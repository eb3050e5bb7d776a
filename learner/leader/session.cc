#include "learner/leader/session.h"

#include <algorithm>
#include <set>

#include "absl/time/clock.h"
#include "runtime/base/status.h"

namespace cohort {

Session::Session(Cluster& cluster, const Reporter& reporter)
    : cluster_(cluster), reporter_(reporter), deadlines_(cluster.options().deadlines) {}

Session::~Session() {
  cluster_.workers().EndRun();
  v1::RankCommand end;
  end.set_end(true);
  cluster_.ranks().RunOnAll(end).IgnoreError();
}

absl::Status Session::Load(const Start& start) {
  const v1::JobSpec& spec = start.job.spec;
  const std::function<bool()>& stop = reporter_.control().stop_requested;
  reporter_.Phase("loading " + spec.model());
  v1::StartRollout rollout;
  *rollout.mutable_spec() = *start.rewards.workers_job;
  // Rewards may follow a schedule, also in a job whose length is given in epochs.
  rollout.mutable_spec()->set_max_steps(start.total_steps);
  *rollout.mutable_rows() = start.rows;
  cluster_.workers().BeginRun(std::move(rollout), start.job.config.vocab_size);

  v1::RankCommand command;
  *command.mutable_start()->mutable_spec() = spec;
  *command.mutable_start()->mutable_rows() = start.rows;
  command.mutable_start()->set_trains(start.trains);
  command.mutable_start()->set_checkpoint(start.checkpoint);
  ASSIGN_OR_RETURN(const auto loaded, cluster_.ranks().RunOnAll(command, stop));
  fingerprint_ = loaded[0].fingerprint();
  micro_batch_tokens_ = loaded[0].micro_batch_tokens();
  for (int rank = 1; rank < std::ssize(loaded); ++rank) {
    micro_batch_tokens_ = std::min(micro_batch_tokens_, loaded[rank].micro_batch_tokens());
    if (loaded[rank].fingerprint() == fingerprint_) continue;
    return InputError("learner rank ", rank, " has another copy of ", spec.model(), " than rank 0");
  }
  cluster_.workers().Admit(fingerprint_);
  last_staffed_ = absl::Now();
  command.set_share_state(true);
  ASSIGN_OR_RETURN(const auto shared, cluster_.ranks().RunOnAll(command));
  return Adopt(shared, start.version);
}

absl::Status Session::AwaitWorkers() {
  const absl::Time deadline = absl::Now() + deadlines_.no_worker;
  while (true) {
    RETURN_IF_ERROR(Collect().status());
    ASSIGN_OR_RETURN(const int expected, cluster_.options().expected_workers());
    const int present = cluster_.workers().Answered();
    if (present >= expected) return absl::OkStatus();
    if (present == 0 || absl::Now() < deadline) continue;
    reporter_.Warn(absl::StrCat("going on with ", present, " of ", expected, " workers"));
    return absl::OkStatus();
  }
}

absl::Status Session::Adopt(const std::vector<v1::RankResult>& results, int version) {
  checksum_ = results[0].adapter_checksum();
  version_ = version;
  cluster_.Edit([&](v1::ClusterStatus& status) { status.set_policy_version(version); });
  for (int rank = 1; rank < std::ssize(results); ++rank) {
    if (results[rank].adapter_checksum() == checksum_) continue;
    return Fault("the adapter of learner rank ", rank, " has come to differ from that of rank 0. ",
                 "Run `cohort doctor` on both.");
  }
  return absl::OkStatus();
}

std::string Session::TransportOf(const WorkerHub::Member& member) const {
  if (member.local) return "local";
  return member.gpu && cluster_.ranks().on_gpu() ? "nccl" : "gloo";
}

absl::StatusOr<std::map<uint64_t, std::string>> Session::OpenLinks(
    const std::vector<WorkerHub::Member>& members) {
  RankGroup& ranks = cluster_.ranks();
  std::vector<int> links(ranks.size());
  for (const auto& [worker, rank] : rank_of_worker_) ++links[rank];
  std::vector<v1::RankCommand> commands(ranks.size());
  for (const WorkerHub::Member& member : members) {
    if (rank_of_worker_.contains(member.id)) continue;
    const auto rank = member.local ? 0 : std::ranges::min_element(links) - links.begin();
    ++links[rank];
    rank_of_worker_[member.id] = static_cast<int>(rank);
    v1::OpenLinks& request = *commands[rank].mutable_open_links();
    (*request.mutable_transports())[member.id] = TransportOf(member);
  }
  ASSIGN_OR_RETURN(const auto results, ranks.Run(std::move(commands)));
  std::map<uint64_t, std::string> tickets;
  for (const v1::RankResult& result : results) {
    tickets.insert(result.tickets().begin(), result.tickets().end());
  }
  return tickets;
}

absl::Status Session::SendAdapter(const std::vector<uint64_t>& workers) {
  std::set<uint64_t> live(workers.begin(), workers.end());
  for (const WorkerHub::Member& member : cluster_.workers().Members()) live.insert(member.id);
  std::vector<v1::RankCommand> commands(cluster_.ranks().size());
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
    commands[rank].mutable_send_adapter()->set_timeout_seconds(
        absl::ToDoubleSeconds(deadlines_.adapter));
  }
  return cluster_.ranks().Run(std::move(commands)).status();
}

absl::Status Session::SyncWorkers() {
  std::vector<WorkerHub::Member> behind = cluster_.workers().Members();
  std::erase_if(behind,
                [&](const WorkerHub::Member& member) { return member.version == version_; });
  if (behind.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(auto tickets, OpenLinks(behind));
  std::vector<uint64_t> workers;
  std::vector<int> queued(cluster_.ranks().size());
  for (const WorkerHub::Member& member : behind) {
    // A rank makes its NCCL transfers one by one, and no worker is blamed for those before its own.
    const int turns = TransportOf(member) == "nccl" ? ++queued[rank_of_worker_.at(member.id)] : 1;
    v1::AdapterNotice notice;
    notice.set_version(version_);
    notice.set_checksum(checksum_);
    notice.set_ticket(tickets[member.id]);
    notice.set_timeout_seconds(absl::ToDoubleSeconds(turns * deadlines_.adapter));
    cluster_.workers().Announce(member.id, std::move(notice));
    workers.push_back(member.id);
  }
  RETURN_IF_ERROR(SendAdapter(workers));
  while (!cluster_.workers().AwaitAdapters(kPollInterval)) {
    RETURN_IF_ERROR(cluster_.ranks().health());
    RETURN_IF_ERROR(reporter_.CheckStop());
    // A transfer to a worker that is lost must make way for the others, and for the next
    // all-reduce.
    RETURN_IF_ERROR(SendAdapter({}));
  }
  return SendAdapter({});
}

std::shared_ptr<const v1::Assignment> Session::NewAssignment(v1::Prompt prompt,
                                                             const v1::Sampling& sampling,
                                                             uint64_t random_key, int step) {
  auto assignment = std::make_shared<v1::Assignment>();
  assignment->set_id(++last_assignment_);
  *assignment->mutable_prompt() = std::move(prompt);
  *assignment->mutable_sampling() = sampling;
  assignment->set_random_key(random_key);
  assignment->set_step(step);
  return assignment;
}

absl::StatusOr<std::vector<v1::Group>> Session::Collect() {
  RETURN_IF_ERROR(cluster_.ranks().health());
  RETURN_IF_ERROR(reporter_.CheckStop());
  ASSIGN_OR_RETURN(WorkerHub::News news, cluster_.workers().Poll(kPollInterval));
  for (const std::string& warning : news.warnings) reporter_.Warn(warning);
  RETURN_IF_ERROR(SyncWorkers());

  if (cluster_.workers().Staffed() || !news.groups.empty()) {
    last_staffed_ = absl::Now();
    told_of_waiting_ = false;
    return std::move(news.groups);
  }
  RETURN_IF_ERROR(cluster_.options().expected_workers().status());
  const absl::Duration waited = absl::Now() - last_staffed_;
  if (waited > deadlines_.no_worker) {
    return Fault("no rollout worker has been connected for ",
                 absl::FormatDuration(deadlines_.no_worker));
  }
  if (waited > absl::Seconds(5) && !std::exchange(told_of_waiting_, true)) {
    reporter_.Phase("waiting for a rollout worker");
  }
  return std::move(news.groups);
}

}  // namespace cohort
