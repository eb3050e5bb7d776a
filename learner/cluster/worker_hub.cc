#include "learner/cluster/worker_hub.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "job/methods.h"
#include "learner/batch/well_formed.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/rpc/failure.h"
#include "runtime/rpc/transport.h"

namespace cohort {
namespace {

// A group that was with this many workers when they were lost is taken to be the cause.
constexpr int kMaxLosses = 8;
constexpr size_t kMaxNameBytes = 128;

std::span<const uint64_t> IdsIn(const google::protobuf::RepeatedField<uint64_t>& ids) {
  return {ids.data(), static_cast<size_t>(ids.size())};
}

}  // namespace

absl::StatusOr<uint64_t> WorkerHub::Join(const v1::WorkerHello& hello,
                                         std::function<void(v1::LeaderMessage)> send) {
  if (hello.protocol() != v1::PROTOCOL_CURRENT) {
    const absl::Status refusal = absl::FailedPreconditionError(
        absl::StrCat("the worker speaks protocol ", hello.protocol(), " and the learner protocol ",
                     v1::PROTOCOL_CURRENT, ". Run one release of Cohort on both."));
    LogWarning("refused a worker: ", refusal.message());
    return refusal;
  }
  absl::MutexLock lock(&mutex_);
  const uint64_t id = ++last_peer_;
  Peer& peer = peers_[id] = {.id = id, .hello = hello, .send = std::move(send)};
  peer.hello.set_name(ToValidUtf8(hello.name().substr(0, kMaxNameBytes)));
  InviteIdle();
  return id;
}

void WorkerHub::Leave(uint64_t worker, absl::string_view reason) {
  absl::MutexLock lock(&mutex_);
  Drop(peers_.at(worker), Fault(reason));
  peers_.erase(worker);
}

absl::Status WorkerHub::Receive(uint64_t worker, v1::WorkerMessage& message) {
  absl::MutexLock lock(&mutex_);
  Peer& peer = peers_.at(worker);
  if (peer.state == Peer::kDropped) return peer.reason;
  if (message.has_heartbeat()) {
    if (message.heartbeat().generated_tokens() > peer.status.generated_tokens()) {
      last_progress_ = peer.last_progress = absl::Now();
    }
    peer.status = message.heartbeat();
  } else if (!run_ || message.run() != run_id_ || peer.state == Peer::kFailed) {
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
    Accept(peer, *message.mutable_group());
  } else if (message.has_backlog()) {
    const v1::Backlog& backlog = message.backlog();
    run_->dispatcher.Report(worker, IdsIn(backlog.queued()), backlog.room(), backlog.received());
    Dispatch();
  } else if (message.has_returned()) {
    run_->dispatcher.Returned(worker, IdsIn(message.returned().ids()));
    Dispatch();
  } else if (message.has_failed()) {
    Fail(peer, FromFailure(message.failed()));
  }
  return peer.state == Peer::kDropped ? peer.reason : absl::OkStatus();
}

void WorkerHub::Tell(Peer& peer, v1::LeaderMessage message) {
  message.set_run(run_id_);
  peer.send(std::move(message));
}

bool WorkerHub::IsActive(const Peer& peer) const {
  // One that is idle after that lacks the others to make a worker with.
  return peer.state == Peer::kIdle ? !run_ || !run_->fingerprint : peer.state < Peer::kFailed;
}

std::vector<WorkerHub::Peer*> WorkerHub::ShardsOf(Peer& peer) {
  if (peer.shards.empty()) return {&peer};
  std::vector<Peer*> shards;
  for (const uint64_t id : peer.shards) shards.push_back(&peers_.at(id));
  return shards;
}

void WorkerHub::InviteIdle() {
  if (!run_) return;
  const size_t count = cohort::ShardsOf(run_->start.spec());
  // A learner's processes belong together by rank, and others by host and kind of device.
  std::map<std::tuple<int, std::string, bool>, std::vector<Peer*>> kinds;
  for (auto& [id, peer] : peers_) {
    if (peer.state != Peer::kIdle || (peer.local() && !run_->fingerprint)) continue;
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

void WorkerHub::Invite(Peer& peer, int shard, const std::string& meeting) {
  v1::LeaderMessage message;
  *message.mutable_start() = run_->start;
  message.mutable_start()->set_shard(shard);
  message.mutable_start()->set_meeting(meeting);
  Tell(peer, std::move(message));
}

void WorkerHub::Enlist(Peer& peer) {
  Dispatcher::Traits traits = {peer.hello.name(), std::max(peer.ready.capacity(), 1),
                               peer.hello.speed(), peer.local() && peer.hello.colocated()};
  for (const Peer* const shard : ShardsOf(peer))
    traits.speed = std::min(traits.speed, shard->hello.speed());
  if (!(traits.speed > 0)) traits.speed = 1;
  run_->dispatcher.AddWorker(peer.id, std::move(traits));
  Dispatch();
}

void WorkerHub::Fail(Peer& peer, const absl::Status& cause) {
  const absl::Status reason = WithContext(cause, peer.hello.name());
  if (peer.shards.size() > 1 && ExitCode(cause) != 2) {
    // It may only have lost another shard, so they all start afresh.
    if (++run_->shard_faults == kMaxLosses) run_->failure = reason;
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

void WorkerHub::Verify(Peer& peer) {
  uint64_t fingerprint = 0;
  for (const Peer* const shard : ShardsOf(peer)) {
    if (shard->state != Peer::kLoaded || !run_->fingerprint) return;
    fingerprint += shard->ready.fingerprint();
  }
  if (fingerprint != *run_->fingerprint) {
    return Drop(
        peer, absl::FailedPreconditionError(absl::StrCat(
                  "its copy of ", run_->start.spec().model(),
                  " has other base weights, or another config or tokenizer, than the learner's")));
  }
  peer.state = Peer::kMember;
  run_->new_member = true;
}

void WorkerHub::Accept(Peer& peer, v1::Group& group) {
  const auto pending = run_->pending.find(group.id());
  if (pending == run_->pending.end()) return;
  if (!IsWellFormed(group, pending->second.assignment->sampling(),
                    run_->start.spec().rewards_size(), run_->vocabulary)) {
    return Drop(peer, absl::FailedPreconditionError("it sent a malformed group"));
  }
  if (!run_->dispatcher.Complete(peer.id, group.id())) return;
  run_->pending.erase(pending);
  run_->shard_faults = 0;
  run_->news.groups.push_back(std::move(group));
  last_progress_ = peer.last_progress = absl::Now();
  Dispatch();
}

void WorkerHub::Release(Peer& peer, absl::string_view reason) {
  peer.announced.reset();
  if (!run_) return;
  const std::vector<uint64_t> groups = run_->dispatcher.RemoveWorker(peer.id);
  for (const uint64_t group : groups) {
    Pending& pending = run_->pending.at(group);
    if (++pending.losses < kMaxLosses || peer.state == Peer::kFailed) continue;
    run_->failure = Fault(kMaxLosses, " workers were lost while they had row ",
                          pending.assignment->prompt().row(), ". The last was ", peer.hello.name(),
                          ": ", reason);
  }
  run_->news.warnings.push_back(absl::StrCat(
      "dropped ", peer.hello.name(), ": ", reason,
      groups.empty() ? ""
                     : absl::StrCat(". Its ", groups.size(), " prompts go to other workers.")));
  Dispatch();
}

void WorkerHub::Drop(Peer& peer, const absl::Status& reason) {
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

void WorkerHub::Dispatch() {
  for (const auto& [worker, orders] : run_->dispatcher.Dispatch()) {
    Peer& peer = peers_.at(worker);
    const std::vector<uint64_t>& groups = orders.groups;
    if (!orders.recalled.empty()) {
      v1::LeaderMessage recall;
      recall.mutable_recall()->mutable_ids()->Add(orders.recalled.begin(), orders.recalled.end());
      Tell(peer, std::move(recall));
    }
    if (run_->dispatcher.GroupsOf(worker) == std::ssize(groups)) peer.last_progress = absl::Now();
    v1::LeaderMessage message;
    size_t bytes = 0;
    for (const uint64_t group : groups) {
      const v1::Assignment& assignment = *run_->pending.at(group).assignment;
      *message.mutable_assignments()->add_groups() = assignment;
      bytes += assignment.ByteSizeLong();
      if (bytes < kMaxMessageBytes / 4 && group != groups.back()) continue;
      Tell(peer, std::exchange(message, {}));
      bytes = 0;
    }
  }
}

void WorkerHub::EnforceDeadlines() {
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
    if (run_->dispatcher.GroupsOf(id) > 0)
      late(peer.last_progress, run_->stall, "made no progress");
    if (!fault.ok()) Drop(peer, fault);
  }
}

void WorkerHub::BeginRun(v1::StartRollout start, int vocabulary) {
  absl::MutexLock lock(&mutex_);
  ++run_id_;
  run_ = Run{.start = std::move(start), .vocabulary = vocabulary, .stall = deadlines_.stall};
  const v1::JobSpec& spec = run_->start.spec();
  const int samples = std::max(spec.num_generations(), spec.eval().num_generations());
  for (const v1::RewardSpec& reward : spec.rewards()) {
    // A group that a reward fails on is then scored one completion at a time.
    run_->stall += absl::Seconds(reward.timeout_seconds()) * (reward.max_retries() + 1 + samples);
  }
  run_->stall += absl::Seconds(spec.environment().timeout_seconds());
  InviteIdle();
}

void WorkerHub::Admit(uint64_t fingerprint) {
  absl::MutexLock lock(&mutex_);
  run_->fingerprint = fingerprint;
  for (auto& [id, peer] : peers_) Verify(*ShardsOf(peer)[0]);
  InviteIdle();
}

void WorkerHub::EndRun() {
  absl::MutexLock lock(&mutex_);
  v1::LeaderMessage end;
  end.set_end(true);
  for (auto& [id, peer] : peers_) {
    if (peer.state == Peer::kDropped) continue;
    Tell(peer, end);
    peer.state = Peer::kIdle;
    peer.shards.clear();
    peer.version = -1;
    peer.announced.reset();
  }
  run_.reset();
}

std::vector<WorkerHub::Member> WorkerHub::Members() const {
  absl::MutexLock lock(&mutex_);
  std::vector<Member> members;
  for (const auto& [id, peer] : peers_) {
    if (peer.state != Peer::kMember) continue;
    members.push_back({id, peer.local(), peer.hello.device() != "cpu", peer.version});
  }
  return members;
}

int WorkerHub::Answered() const {
  absl::MutexLock lock(&mutex_);
  int answered = 0, left_over = 0;
  for (const auto& [id, peer] : peers_) {
    answered += peer.state == Peer::kFailed || (peer.version >= 0 && IsActive(peer));
    left_over += peer.state == Peer::kIdle && !peer.local();
  }
  return answered > 0 ? answered + left_over : 0;
}

bool WorkerHub::AnyActive() const {
  absl::MutexLock lock(&mutex_);
  for (const auto& [id, peer] : peers_) {
    if (IsActive(peer)) return true;
  }
  return false;
}

int WorkerHub::capacity() const {
  absl::MutexLock lock(&mutex_);
  return run_->dispatcher.capacity();
}

void WorkerHub::Announce(uint64_t worker, v1::AdapterNotice notice) {
  absl::MutexLock lock(&mutex_);
  const auto found = peers_.find(worker);
  if (found == peers_.end() || found->second.state != Peer::kMember) return;
  found->second.announced = absl::Now();
  found->second.time_to_confirm = absl::Seconds(notice.timeout_seconds());
  v1::LeaderMessage message;
  *message.mutable_adapter() = std::move(notice);
  Tell(found->second, std::move(message));
}

bool WorkerHub::AwaitAdapters(absl::Duration wait) {
  absl::MutexLock lock(&mutex_);
  const auto confirmed = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return std::ranges::none_of(
        peers_, [](const auto& entry) { return entry.second.announced.has_value(); });
  };
  mutex_.AwaitWithTimeout(absl::Condition(&confirmed), wait);
  EnforceDeadlines();
  return confirmed();
}

void WorkerHub::Submit(const Assignments& assignments, std::span<const uint64_t> due) {
  absl::MutexLock lock(&mutex_);
  for (const auto& assignment : assignments) {
    run_->pending[assignment->id()] = {assignment};
    run_->dispatcher.AddGroup(assignment->id());
  }
  for (const uint64_t group : due) {
    if (run_->pending.contains(group)) run_->dispatcher.MakeDue(group);
  }
  Dispatch();
}

absl::StatusOr<WorkerHub::News> WorkerHub::Poll(absl::Duration wait) {
  absl::MutexLock lock(&mutex_);
  const auto woken = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !run_->news.groups.empty() || run_->new_member;
  };
  mutex_.AwaitWithTimeout(absl::Condition(&woken), wait);
  run_->new_member = false;
  EnforceDeadlines();
  RETURN_IF_ERROR(run_->failure);
  absl::Status last_failure;
  for (const auto& [id, peer] : peers_) {
    if (IsActive(peer)) return std::exchange(run_->news, {});
    if (peer.state == Peer::kFailed) last_failure = peer.reason;
  }
  RETURN_IF_ERROR(last_failure);
  return std::exchange(run_->news, {});
}

absl::Time WorkerHub::Describe(v1::ClusterStatus& status) const {
  absl::MutexLock lock(&mutex_);
  for (const auto& [id, peer] : peers_) {
    if (peer.state == Peer::kDropped) continue;
    v1::WorkerStatus& worker = *status.add_workers() = peer.status;
    worker.set_name(peer.hello.name());
    worker.set_device(peer.hello.device());
    worker.set_policy_version(peer.version);
    worker.set_groups(run_ ? run_->dispatcher.GroupsOf(id) : 0);
  }
  if (run_) {
    status.set_groups_waiting(run_->dispatcher.waiting());
    status.set_groups_generating(static_cast<int>(run_->pending.size()) -
                                 run_->dispatcher.waiting());
    status.set_groups_ready(status.groups_ready() + static_cast<int>(run_->news.groups.size()));
  }
  return last_progress_;
}

}  // namespace cohort
