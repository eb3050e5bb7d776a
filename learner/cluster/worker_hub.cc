#include "learner/cluster/worker_hub.h"

#include "absl/time/clock.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "runtime/base/version.h"

namespace cohort {
namespace {

constexpr size_t kMaxNameBytes = 128;

}  // namespace

absl::StatusOr<uint64_t> WorkerHub::Join(const v1::WorkerHello& hello,
                                         std::function<void(v1::LeaderMessage)> send) {
  if (hello.protocol() != v1::PROTOCOL_CURRENT) {
    const std::string release =
        hello.release().empty() ? kUnnamedReleases : KeepEnds(hello.release(), kMaxNameBytes);
    const absl::Status refusal = absl::FailedPreconditionError(
        absl::StrCat("the worker runs Cohort ", release, " with protocol ", hello.protocol(),
                     ", and the learner ", AbslView(Version()), " with protocol ",
                     v1::PROTOCOL_CURRENT, ". Run one release on both."));
    LogWarning("refused a worker: ", refusal.message());
    return refusal;
  }
  absl::MutexLock lock(&mutex_);
  const uint64_t id = ++last_peer_;
  Peer& peer = peers_[id] = {hello, std::move(send)};
  peer.hello.set_name(ToValidUtf8(hello.name().substr(0, kMaxNameBytes)));
  for (auto& [number, run] : runs_) {
    run.Join(id, peer.hello, peer.send);
    run.InviteNew();
  }
  return id;
}

void WorkerHub::Leave(uint64_t worker, absl::string_view reason) {
  absl::MutexLock lock(&mutex_);
  for (auto& [id, run] : runs_) run.Leave(worker, reason);
  peers_.erase(worker);
}

absl::Status WorkerHub::Receive(uint64_t worker, v1::WorkerMessage& message) {
  absl::MutexLock lock(&mutex_);
  Peer& peer = peers_.at(worker);
  RETURN_IF_ERROR(peer.dropped);
  if (message.has_group() ||
      message.heartbeat().generated_tokens() > peer.status.generated_tokens())
    last_progress_ = absl::Now();
  if (message.has_heartbeat()) peer.status = message.heartbeat();
  for (auto& [id, run] : runs_) {
    if (message.has_heartbeat() || message.run() == id)
      RETURN_IF_ERROR(run.Receive(worker, message));
  }
  return absl::OkStatus();
}

RunWorkers& WorkerHub::BeginRun(uint64_t id, v1::StartRollout start, int vocabulary) {
  absl::MutexLock lock(&mutex_);
  RunWorkers& run = runs_.try_emplace(id, id, std::move(start), vocabulary, deadlines_, lose_ranks_)
                        .first->second;
  for (const auto& [worker, peer] : peers_) {
    if (peer.dropped.ok()) run.Join(worker, peer.hello, peer.send);
  }
  run.InviteNew();
  return run;
}

void WorkerHub::EndRun(uint64_t id) {
  absl::MutexLock lock(&mutex_);
  for (const auto& [worker, reason] : runs_.at(id).End()) peers_.at(worker).dropped = reason;
  runs_.erase(id);
}

absl::Time WorkerHub::Describe(v1::ClusterStatus& status) const {
  absl::MutexLock lock(&mutex_);
  std::map<uint64_t, v1::WorkerStatus> workers;
  for (const auto& [id, peer] : peers_) {
    if (!peer.dropped.ok()) continue;
    v1::WorkerStatus& worker = workers[id] = peer.status;
    worker.set_name(peer.hello.name());
    worker.set_device(peer.hello.device());
    worker.set_policy_version(-1);
  }
  for (const auto& [id, run] : runs_) run.Describe(status, workers);
  for (auto& [id, worker] : workers) *status.add_workers() = std::move(worker);
  return last_progress_;
}

}  // namespace cohort
