#include "learner/cluster/run_workers.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "job/methods.h"
#include "job/usage.h"
#include "learner/batch/well_formed.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/rpc/failure.h"
#include "runtime/rpc/transport.h"

namespace cohort {
namespace {

// A group that was with this many workers when they were lost is taken to be the cause.
constexpr int kMaxLosses = 8;

std::span<const uint64_t> IdsIn(const google::protobuf::RepeatedField<uint64_t>& ids) {
  return {ids.data(), static_cast<size_t>(ids.size())};
}

Deadlines WithTimeForRewards(Deadlines deadlines, const v1::JobSpec& spec) {
  const int samples = std::max(spec.num_generations(), spec.eval().num_generations());
  for (const v1::RewardSpec& reward : spec.rewards()) {
    // A group that a reward fails on is then scored one completion at a time.
    deadlines.stall +=
        absl::Seconds(reward.timeout_seconds()) * (reward.max_retries() + 1 + samples);
  }
  deadlines.stall += absl::Seconds(spec.environment().timeout_seconds());
  return deadlines;
}

}  // namespace

RunWorkers::RunWorkers(uint64_t id, v1::StartRollout start, int vocabulary,
                       const Deadlines& deadlines,
                       std::function<void(absl::string_view)> lose_ranks)
    : id_(id),
      start_(std::move(start)),
      model_files_(FilesStamp(start_.spec().model())),
      vocabulary_(vocabulary),
      deadlines_(WithTimeForRewards(deadlines, start_.spec())),
      lose_ranks_(std::move(lose_ranks)) {}

void RunWorkers::Join(uint64_t worker, const v1::WorkerHello& hello,
                      std::function<void(v1::LeaderMessage)> send) {
  absl::MutexLock lock(&mutex_);
  peers_[worker] = {.id = worker, .hello = hello, .send = std::move(send)};
}

void RunWorkers::InviteNew() {
  absl::MutexLock lock(&mutex_);
  InviteIdle();
}

void RunWorkers::Leave(uint64_t worker, absl::string_view reason) {
  absl::MutexLock lock(&mutex_);
  if (!peers_.contains(worker)) return;
  Drop(peers_.at(worker), Fault(reason));
  peers_.erase(worker);
}

absl::Status RunWorkers::Receive(uint64_t worker, v1::WorkerMessage& message) {
  absl::MutexLock lock(&mutex_);
  Peer& peer = peers_.at(worker);
  if (peer.state == Peer::kDropped) return peer.reason;
  if (message.has_heartbeat()) {
    const v1::WorkerStatus& status = message.heartbeat();
    if (status.generated_tokens() > peer.generated_tokens || status.awaits_turn())
      peer.last_progress = absl::Now();
    peer.generated_tokens = status.generated_tokens();
  } else if (peer.state == Peer::kFailed) {
    return absl::OkStatus();
  } else if (message.has_meeting() && peer.state == Peer::kLoading && peer.shards[0] == worker) {
    const std::vector<Peer*> shards = ShardsOf(peer);
    for (int index = 1; index < std::ssize(shards); ++index)
      Invite(*shards[index], index, message.meeting());
  } else if (message.has_ready() && peer.state == Peer::kLoading) {
    peer.ready = message.ready();
    peer.state = Peer::kLoaded;
    Verify(*ShardsOf(peer)[0]);
  } else if (message.has_adapter_received() && peer.announced) {
    peer.announced.reset();
    for (Peer* const shard : ShardsOf(peer)) shard->version = message.adapter_received();
    Enlist(peer);
  } else if (message.has_group()) {
    AddUsage(message.usage(), news_.usage);
    Accept(peer, *message.mutable_group());
  } else if (message.has_backlog()) {
    const v1::Backlog& backlog = message.backlog();
    dispatcher_.Report(worker, IdsIn(backlog.queued()), backlog.room(), backlog.received());
    Dispatch();
  } else if (message.has_returned()) {
    dispatcher_.Returned(worker, IdsIn(message.returned().ids()));
    Dispatch();
  } else if (message.has_failed()) {
    Fail(peer, FromFailure(message.failed()));
  }
  return peer.state == Peer::kDropped ? peer.reason : absl::OkStatus();
}

void RunWorkers::Tell(Peer& peer, v1::LeaderMessage message) {
  message.set_run(id_);
  peer.send(std::move(message));
}

bool RunWorkers::IsActive(const Peer& peer) const {
  // One that is idle after that lacks the others to make a worker with.
  return peer.state == Peer::kIdle ? !fingerprint_ : peer.state < Peer::kFailed;
}

std::vector<RunWorkers::Peer*> RunWorkers::ShardsOf(Peer& peer) {
  if (peer.shards.empty()) return {&peer};
  std::vector<Peer*> shards;
  for (const uint64_t id : peer.shards) shards.push_back(&peers_.at(id));
  return shards;
}

void RunWorkers::InviteIdle() {
  const size_t count = cohort::ShardsOf(start_.spec());
  // A learner's processes belong together by rank, and others by host and kind of device.
  std::map<std::tuple<int, std::string, bool>, std::vector<Peer*>> kinds;
  for (auto& [id, peer] : peers_) {
    if (peer.state != Peer::kIdle || (peer.local() && !fingerprint_)) continue;
    const v1::WorkerHello& hello = peer.hello;
    kinds[{peer.local() ? hello.rank() / static_cast<int>(count) : -1,
           peer.local() ? "" : hello.host(), hello.device() == "cpu"}]
        .push_back(&peer);
  }
  for (auto& [kind, idle] : kinds) {
    std::ranges::sort(idle, {}, [](const Peer* peer) {
      return std::tuple(peer->hello.rank(), peer->hello.device().size(), peer->hello.device(),
                        peer->hello.name());
    });
    for (std::span rest(idle); rest.size() >= count; rest = rest.subspan(count)) {
      for (Peer* const peer : rest.first(count)) {
        peer->state = Peer::kLoading;
        peer->last_progress = absl::Now();
        for (const Peer* const shard : rest.first(count)) peer->shards.push_back(shard->id);
      }
      Invite(*rest[0], 0, "");
    }
  }
}

void RunWorkers::Invite(Peer& peer, int shard, const std::string& meeting) {
  v1::LeaderMessage message;
  *message.mutable_start() = start_;
  message.mutable_start()->set_shard(shard);
  message.mutable_start()->set_meeting(meeting);
  message.mutable_start()->set_weight(weight_);
  Tell(peer, std::move(message));
}

void RunWorkers::Enlist(Peer& peer) {
  Dispatcher::Traits traits = {peer.hello.name(), std::max(peer.ready.capacity(), 1),
                               peer.hello.speed(), peer.ready.takes_turns()};
  for (const Peer* const shard : ShardsOf(peer))
    traits.speed = std::min(traits.speed, shard->hello.speed());
  if (!(traits.speed > 0)) traits.speed = 1;
  dispatcher_.AddWorker(peer.id, std::move(traits));
  Dispatch();
}

void RunWorkers::Fail(Peer& peer, const absl::Status& cause) {
  const absl::Status reason = WithContext(cause, peer.hello.name());
  if (peer.shards.size() > 1 && ExitCode(cause) != 2) {
    // It may only have lost another shard, so they all start afresh.
    if (++shard_faults_ == kMaxLosses) failure_ = reason;
    return Drop(peer, Fault(cause.message()));
  }
  v1::LeaderMessage end;
  end.set_end(true);
  const std::vector<Peer*> shards = ShardsOf(peer);
  for (Peer* const shard : shards) {
    shard->state = Peer::kFailed;
    shard->reason = reason;
    shard->shards.clear();
    Tell(*shard, end);
  }
  Release(*shards[0], cause.message());
}

void RunWorkers::Verify(Peer& peer) {
  uint64_t fingerprint = 0;
  for (const Peer* const shard : ShardsOf(peer)) {
    if (shard->state != Peer::kLoaded || !fingerprint_) return;
    fingerprint += shard->ready.fingerprint();
  }
  if (fingerprint != *fingerprint_) {
    // That is no fault of the worker, which other jobs need.
    if (FilesStamp(start_.spec().model()) != model_files_)
      return Fail(peer, InputError("the files of ", start_.spec().model(),
                                   " have changed since the job began"));
    return Drop(
        peer, absl::FailedPreconditionError(absl::StrCat(
                  "its copy of ", start_.spec().model(),
                  " has other base weights, or another config or tokenizer, than the learner's")));
  }
  peer.state = Peer::kMember;
  new_member_ = true;
}

void RunWorkers::Accept(Peer& peer, v1::Group& group) {
  const auto pending = pending_.find(group.id());
  if (pending == pending_.end()) return;
  if (!IsWellFormed(group, pending->second.assignment->sampling(), start_.spec().rewards_size(),
                    vocabulary_)) {
    return Drop(peer, absl::FailedPreconditionError("it sent a malformed group"));
  }
  if (!dispatcher_.Complete(peer.id, group.id())) return;
  pending_.erase(pending);
  shard_faults_ = 0;
  group.clear_learner();
  if (peer.local()) group.set_learner(peer.hello.rank() / cohort::ShardsOf(start_.spec()));
  news_.groups.push_back(std::move(group));
  peer.last_progress = absl::Now();
  Dispatch();
}

void RunWorkers::Release(Peer& peer, absl::string_view reason) {
  peer.announced.reset();
  const std::vector<uint64_t> groups = dispatcher_.RemoveWorker(peer.id);
  for (const uint64_t group : groups) {
    Pending& pending = pending_.at(group);
    if (++pending.losses < kMaxLosses || peer.state == Peer::kFailed) continue;
    failure_ = Fault(kMaxLosses, " workers were lost while they had row ",
                     pending.assignment->prompt().row(), ". The last was ", peer.hello.name(), ": ",
                     reason);
  }
  news_.warnings.push_back(absl::StrCat(
      "dropped ", peer.hello.name(), ": ", reason,
      groups.empty() ? ""
                     : absl::StrCat(". Its ", groups.size(), " prompts go to other workers.")));
  Dispatch();
}

void RunWorkers::Drop(Peer& peer, const absl::Status& reason) {
  const Peer::State before = peer.state;
  if (before == Peer::kDropped) return;
  const std::vector<Peer*> shards = ShardsOf(peer);
  const absl::Status shared = WithContext(reason, "its shard " + peer.hello.name());
  for (Peer* const shard : shards) {
    shard->state = Peer::kDropped;
    shard->reason = shard == &peer ? reason : shared;
    shard->shards.clear();
  }
  if (shards.size() > 1 && peer.local() && lose_ranks_)
    lose_ranks_(absl::StrCat("learner rank ", peer.hello.rank(), " was lost: ", reason.message()));
  if (before != Peer::kFailed) Release(*shards[0], shards[0]->reason.message());
}

void RunWorkers::Dispatch() {
  for (const auto& [worker, orders] : dispatcher_.Dispatch()) {
    Peer& peer = peers_.at(worker);
    const std::vector<uint64_t>& groups = orders.groups;
    if (!orders.recalled.empty()) {
      v1::LeaderMessage recall;
      recall.mutable_recall()->mutable_ids()->Add(orders.recalled.begin(), orders.recalled.end());
      Tell(peer, std::move(recall));
    }
    if (dispatcher_.GroupsOf(worker) == std::ssize(groups)) peer.last_progress = absl::Now();
    v1::LeaderMessage message;
    size_t bytes = 0;
    for (const uint64_t group : groups) {
      const v1::Assignment& assignment = *pending_.at(group).assignment;
      *message.mutable_assignments()->add_groups() = assignment;
      bytes += assignment.ByteSizeLong();
      if (bytes < kMaxMessageBytes / 4 && group != groups.back()) continue;
      Tell(peer, std::exchange(message, {}));
      bytes = 0;
    }
  }
}

void RunWorkers::EnforceDeadlines() {
  const absl::Time now = absl::Now();
  for (auto& [id, peer] : peers_) {
    absl::Status fault;
    const auto late = [&](absl::Time since, absl::Duration limit, const char* what) {
      if (now - since > limit)
        fault.Update(Fault("it ", what, " in ", absl::FormatDuration(limit)));
    };
    if (peer.announced) late(*peer.announced, peer.time_to_confirm, "did not confirm the adapter");
    if (peer.state == Peer::kLoading)
      late(peer.last_progress, deadlines_.load, "did not load the model");
    if (dispatcher_.GroupsOf(id) > 0)
      late(peer.last_progress, deadlines_.stall, "made no progress");
    if (!fault.ok()) Drop(peer, fault);
  }
}

void RunWorkers::Admit(uint64_t fingerprint) {
  absl::MutexLock lock(&mutex_);
  fingerprint_ = fingerprint;
  for (auto& [id, peer] : peers_) Verify(*ShardsOf(peer)[0]);
  InviteIdle();
}

std::map<uint64_t, absl::Status> RunWorkers::End() {
  absl::MutexLock lock(&mutex_);
  v1::LeaderMessage end;
  end.set_end(true);
  std::map<uint64_t, absl::Status> dropped;
  for (auto& [id, peer] : peers_) {
    if (peer.state == Peer::kDropped) dropped[id] = peer.reason;
    if (peer.state != Peer::kDropped) Tell(peer, end);
  }
  peers_.clear();
  return dropped;
}

std::vector<RunWorkers::Member> RunWorkers::Members() const {
  absl::MutexLock lock(&mutex_);
  std::vector<Member> members;
  for (const auto& [id, peer] : peers_) {
    if (peer.state != Peer::kMember) continue;
    members.push_back({id, peer.local(), peer.hello.device() != "cpu", peer.version});
  }
  return members;
}

std::map<std::string, std::string> RunWorkers::KernelWinners() const {
  absl::MutexLock lock(&mutex_);
  std::map<std::string, std::string> winners;
  for (const auto& [id, peer] : peers_)
    winners.insert(peer.ready.kernel_winners().begin(), peer.ready.kernel_winners().end());
  return winners;
}

int RunWorkers::Answered() const {
  absl::MutexLock lock(&mutex_);
  int answered = 0, left_over = 0;
  for (const auto& [id, peer] : peers_) {
    answered += peer.state == Peer::kFailed || (peer.version >= 0 && IsActive(peer));
    left_over += peer.state == Peer::kIdle && !peer.local();
  }
  return answered > 0 ? answered + left_over : 0;
}

bool RunWorkers::AnyActive() const {
  absl::MutexLock lock(&mutex_);
  for (const auto& [id, peer] : peers_) {
    if (IsActive(peer)) return true;
  }
  return false;
}

bool RunWorkers::AnyTakesTurns() const {
  absl::MutexLock lock(&mutex_);
  return std::ranges::any_of(peers_,
                             [](const auto& entry) { return entry.second.ready.takes_turns(); });
}

int RunWorkers::capacity() const {
  absl::MutexLock lock(&mutex_);
  return dispatcher_.capacity();
}

void RunWorkers::Announce(uint64_t worker, v1::AdapterNotice notice) {
  absl::MutexLock lock(&mutex_);
  const auto found = peers_.find(worker);
  if (found == peers_.end() || found->second.state != Peer::kMember) return;
  found->second.announced = absl::Now();
  found->second.time_to_confirm = absl::Seconds(notice.timeout_seconds());
  v1::LeaderMessage message;
  *message.mutable_adapter() = std::move(notice);
  Tell(found->second, std::move(message));
}

bool RunWorkers::AwaitAdapters(absl::Duration wait) {
  absl::MutexLock lock(&mutex_);
  const auto confirmed = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return std::ranges::none_of(
        peers_, [](const auto& entry) { return entry.second.announced.has_value(); });
  };
  mutex_.AwaitWithTimeout(absl::Condition(&confirmed), wait);
  EnforceDeadlines();
  return confirmed();
}

void RunWorkers::SetWeight(double weight) {
  absl::MutexLock lock(&mutex_);
  if (std::exchange(weight_, weight) == weight) return;
  v1::LeaderMessage message;
  message.set_weight(weight);
  for (auto& [id, peer] : peers_) {
    if (peer.shards.size() == 1) Tell(peer, message);  // A sharded job runs alone.
  }
}

void RunWorkers::Submit(const Assignments& assignments, std::span<const uint64_t> due) {
  absl::MutexLock lock(&mutex_);
  for (const auto& assignment : assignments) {
    pending_[assignment->id()] = {assignment};
    dispatcher_.AddGroup(assignment->id());
  }
  for (const uint64_t group : due) {
    if (pending_.contains(group)) dispatcher_.MakeDue(group);
  }
  Dispatch();
}

absl::StatusOr<RunWorkers::News> RunWorkers::Poll(absl::Duration wait) {
  absl::MutexLock lock(&mutex_);
  const auto woken = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !news_.groups.empty() || new_member_;
  };
  mutex_.AwaitWithTimeout(absl::Condition(&woken), wait);
  new_member_ = false;
  EnforceDeadlines();
  RETURN_IF_ERROR(failure_);
  absl::Status last_failure;
  for (const auto& [id, peer] : peers_) {
    if (IsActive(peer)) return std::exchange(news_, {});
    if (peer.state == Peer::kFailed) last_failure = peer.reason;
  }
  RETURN_IF_ERROR(last_failure);
  return std::exchange(news_, {});
}

void RunWorkers::Describe(v1::ClusterStatus& status,
                          std::map<uint64_t, v1::WorkerStatus>& workers) const {
  absl::MutexLock lock(&mutex_);
  for (const auto& [id, peer] : peers_) {
    if (peer.state == Peer::kDropped) workers.erase(id);
    const auto worker = workers.find(id);
    if (worker == workers.end()) continue;
    worker->second.set_policy_version(std::max(worker->second.policy_version(), peer.version));
    worker->second.set_groups(worker->second.groups() + dispatcher_.GroupsOf(id));
  }
  const int waiting = dispatcher_.waiting();
  status.set_groups_waiting(status.groups_waiting() + waiting);
  status.set_groups_generating(status.groups_generating() + std::ssize(pending_) - waiting);
  status.set_groups_ready(status.groups_ready() + std::ssize(news_.groups));
}

}  // namespace cohort
