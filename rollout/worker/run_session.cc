#include "rollout/worker/run_session.h"

#include "job/methods.h"
#include "kernels/cpu/threads.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/comm/addresses.h"
#include "runtime/device/device.h"
#include "runtime/rpc/failure.h"

namespace cohort {

RunSession::RunSession(uint64_t id, v1::StartRollout start, Context& context)
    : id_(id), context_(context), options_(context.options), sharded_(ShardsOf(start.spec()) > 1) {
  const auto load_done = std::make_shared<std::promise<void>>();
  const std::shared_future<void> earlier =
      std::exchange(context.last_load, load_done->get_future().share());
  thread_.Run([this, earlier, load_done, start = std::move(start)] {
    if (earlier.valid()) earlier.wait();
    std::optional<ShardLine> line;
    const bool loaded = Try([&] { return Load(start, line); });
    load_done->set_value();
    if (loaded) Try([&] { return Begin(start, std::move(line)); });
    loading_ = false;
  });
}

RunSession::~RunSession() {
  End(/*orderly=*/false);
  thread_.Run([] {}).wait();
}

void RunSession::End(bool orderly) {
  if (ended_.exchange(true)) return;
  Retire();
  thread_.Run([this, orderly] { TearDown(orderly); });
}

void RunSession::Obey(v1::LeaderMessage message) {
  thread_.Run([this, message = std::move(message)]() mutable {
    if (run_ == nullptr || ended_) return;
    if (message.has_assignments()) run_->Assign(std::move(*message.mutable_assignments()));
    if (message.has_recall()) run_->Recall(message.recall());
    if (message.has_weight()) run_->SetWeight(message.weight());
    if (message.has_adapter()) Try([&] { return ReceiveAdapter(message.adapter()); });
  });
}

bool RunSession::Try(const std::function<absl::Status()>& work) {
  const absl::Status status = Catching(work);
  if (status.ok()) return true;
  Fail(status);
  TearDown(/*orderly=*/false);
  return false;
}

absl::StatusOr<std::string> RunSession::OwnHost() const {
  if (!options_.advertise_host.empty()) return options_.advertise_host;
  ASSIGN_OR_RETURN(const Address learner, Address::Parse(options_.learner));
  return LocalAddressToward(learner.host);
}

void RunSession::Send(v1::WorkerMessage message) {
  message.set_run(id_);
  context_.send(std::move(message));
}

absl::StatusOr<ShardLine> RunSession::MeetShards(const v1::StartRollout& start,
                                                 const std::function<bool()>& cancelled) {
  ASSIGN_OR_RETURN(const std::string host, OwnHost());
  const ShardLine::Options options = {{start.shard(), ShardsOf(start.spec()),
                                       context_.device.device(), host, options_.shard_timeout},
                                      /*needs_meeting=*/!options_.rank,
                                      cancelled};
  if (start.shard() > 0) return ShardLine::Join(options, start.meeting());
  return ShardLine::Open(options, [&](std::string ticket) {
    v1::WorkerMessage message;
    message.set_meeting(std::move(ticket));
    Send(std::move(message));
  });
}

absl::Status RunSession::Load(const v1::StartRollout& start, std::optional<ShardLine>& line) {
  UseDevice(context_.device.device());
  const auto cancelled = [this] { return ended_ || context_.stop_requested(); };
  if (sharded_) {
    ASSIGN_OR_RETURN(line, MeetShards(start, cancelled));
  }
  ASSIGN_OR_RETURN(loaded_, context_.device.LoadForWorker(id_, start, cancelled,
                                                          line ? line->meeting() : std::nullopt));
  return ended_ ? absl::CancelledError("the run has ended") : absl::OkStatus();
}

absl::Status RunSession::Begin(const v1::StartRollout& start, std::optional<ShardLine> line) {
  loop_ = context_.loop.Acquire(loaded_, std::move(line));
  ASSIGN_OR_RETURN(run_, RolloutRun::Start(id_, *loop_, loaded_, start,
                                           {std::bind_front(&RunSession::Send, this),
                                            std::bind_front(&RunSession::Fail, this)}));
  v1::WorkerMessage message;
  message.mutable_ready()->set_fingerprint(loaded_.model->fingerprint);
  *message.mutable_ready()->mutable_kernel_winners() = loaded_.kernel_winners;
  message.mutable_ready()->set_capacity(run_->capacity());
  message.mutable_ready()->set_takes_turns(loaded_.plan.takes_turns);
  Send(std::move(message));
  return absl::OkStatus();
}

absl::StatusOr<at::Tensor> RunSession::FetchAdapter(const v1::AdapterNotice& notice) {
  if (options_.rank) {
    const at::Tensor learners = context_.device.shared_adapter(id_);
    if (!learners.defined()) return absl::CancelledError("the learner has ended the job");
    // The default stream orders this copy before the next update.
    return loaded_.plan.takes_turns ? learners : learners.clone();
  }
  if (!notice.ticket().empty()) {
    ASSIGN_OR_RETURN(link_, AcceptLink(notice.ticket()));
  }
  if (link_ == nullptr) return Fault("the learner offered no link");
  at::Tensor flat = run_->NewStagingBuffer();
  Synchronize(context_.device.device());  // The link writes from a stream of its own.
  const absl::Duration timeout = absl::Seconds(notice.timeout_seconds());
  const auto transfer = [&] { return link_->Transfer(flat, timeout); };
  const absl::MutexLockMaybe turn(link_->UsesNccl() ? &context_.nccl : nullptr);
  const bool must_pause = link_->UsesNccl() && sharded_;
  RETURN_IF_ERROR(must_pause ? loop_->WhilePaused(timeout, transfer) : transfer());
  return flat;
}

absl::Status RunSession::ReceiveAdapter(const v1::AdapterNotice& notice) {
  absl::StatusOr<at::Tensor> flat = FetchAdapter(notice);
  if (flat.ok() && AdapterChecksum(*flat) != notice.checksum())
    flat = Fault("its checksum is wrong");
  kernels::cpu::ReleaseThreads();
  if (flat.ok()) {
    loop_->StageAdapter(id_, *std::move(flat), notice.version());
    v1::WorkerMessage receipt;
    receipt.set_adapter_received(notice.version());
    Send(std::move(receipt));
    return absl::OkStatus();
  }
  if (IsDeviceFault(flat.status())) return flat.status();
  if (ended_ || (options_.rank && absl::IsCancelled(flat.status()))) return absl::OkStatus();
  // This may be a passing fault, so the worker starts afresh and does not give the job up.
  LogWarning("the adapter did not arrive: ", flat.status().message());
  context_.close(absl::OkStatus());
  return absl::OkStatus();
}

// In a learner's process, the job is the learner's to end.
void RunSession::Retire() {
  if (!options_.rank) context_.device.Retire(id_);
}

void RunSession::TearDown(bool orderly) {
  if (is_over_) return;
  Retire();
  // The process of a learner is ended by the leader, which may first want to save.
  const absl::Duration wait =
      orderly || options_.rank ? options_.shard_timeout : options_.peer_timeout;
  if (loop_ != nullptr && sharded_ && !loop_->Stop(orderly, wait)) {
    ExitAtOnce(Fault("another shard of this worker was lost, and did not finish a sum in ",
                     absl::FormatDuration(wait)));
  }
  run_.reset();
  context_.loop.Release(std::move(loop_));
  {
    const absl::MutexLockMaybe turn(link_ && link_->UsesNccl() ? &context_.nccl : nullptr);
    link_.reset();
  }
  if (sharded_) context_.device.LeaveShards();
  const std::shared_ptr<void> last_to_go = loaded_.hold;
  loaded_ = {};
  is_over_ = true;
}

void RunSession::Fail(const absl::Status& status) {
  // The leader then sees a lost worker, not a failed job, and waits for the restarted one.
  if (IsDeviceFault(status)) return context_.close(status);
  // If the cause is a lost shard, the leader hears of that first, and can name it.
  if (sharded_ && ExitCode(status) != 2) absl::SleepFor(absl::Milliseconds(300));
  if (ended_ || context_.stop_requested()) return;
  if (!options_.quiet && !IsNoRoom(status)) LogError(status.message());
  v1::WorkerMessage message;
  *message.mutable_failed() = ToFailure(status);
  Send(std::move(message));
}

}  // namespace cohort
