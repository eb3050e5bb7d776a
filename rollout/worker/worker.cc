#include "rollout/worker/worker.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include "cohort/v1/rollout.grpc.pb.h"
#include "job/methods.h"
#include "rollout/worker/rollout_run.h"
#include "runtime/base/host.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/comm/adapter_link.h"
#include "runtime/comm/addresses.h"
#include "runtime/device/device.h"
#include "runtime/rpc/channel.h"
#include "runtime/rpc/failure.h"
#include "runtime/rpc/live_stream.h"
#include "runtime/rpc/transport.h"

namespace cohort {

// One stream to the leader. Its messages are read on one thread and obeyed, in order, on another,
// because loading a model or receiving an adapter must not hold the heartbeats up.
class Worker::Connection {
 public:
  using Call = grpc::ClientReaderWriter<v1::WorkerMessage, v1::LeaderMessage>;

  Connection(Worker& worker, Call* call, grpc::ClientContext* context,
             const std::function<bool()>& stop_requested)
      : worker_(worker),
        options_(worker.options_),
        device_(worker.device_.device()),
        stop_requested_(stop_requested),
        stream_(call, context, options_.peer_timeout, [this] { return Heartbeat(); }) {}

  // Returns whether the leader was ever heard.
  bool Serve() {
    v1::WorkerMessage greeting;
    v1::WorkerHello& hello = *greeting.mutable_hello();
    hello.set_protocol(v1::PROTOCOL_CURRENT);
    hello.set_name(options_.name);
    hello.set_device(device_.str());
    if (options_.rank) hello.set_rank(*options_.rank);
    hello.set_colocated(worker_.device_.options().colocated);
    hello.set_host(HostName());
    hello.set_speed(options_.speed);
    stream_.Send(std::move(greeting));

    bool heard = false;
    {
      ThreadPool control(1);
      control.Run([this] { UseDevice(device_); });
      for (v1::LeaderMessage message; stream_.Read(&message) && !stop_requested_();) {
        if (!std::exchange(heard, true)) {
          if (options_.log_connections) LogInfo("connected to ", options_.learner);
          worker_.SetPhase("idle");
        }
        if (message.has_start() || message.has_end())
          wanted_run_ = message.has_start() ? message.run() : 0;
        if (message.kind_case() == v1::LeaderMessage::KIND_NOT_SET) continue;
        control.Run([this, message = std::move(message)]() mutable {
          const absl::Status status = Catching([&] { return Obey(message); });
          if (status.ok()) return;
          Fail(message.run(), status);
          EndRun(/*orderly=*/false);
        });
      }
      wanted_run_ = 0;
    }
    stream_.Close();
    EndRun(/*orderly=*/false);
    return heard;
  }

 private:
  absl::Status Obey(v1::LeaderMessage& message) {
    if (message.has_start()) return StartRun(message.run(), message.start());
    if (message.has_end()) EndRun(/*orderly=*/true);
    if (run_ == nullptr) return absl::OkStatus();
    if (message.has_assignments()) run_->Assign(std::move(*message.mutable_assignments()));
    if (message.has_recall()) run_->Recall(message.recall());
    if (!message.has_adapter()) return absl::OkStatus();
    v1::WorkerMessage receipt;
    receipt.set_run(message.run());
    receipt.set_adapter_received(message.adapter().version());
    if (const absl::Status status = ReceiveAdapter(message.adapter()); status.ok()) {
      stream_.Send(std::move(receipt));
    } else if (IsDeviceFault(status)) {
      return status;
    } else {
      // This may be a passing fault, so the worker starts afresh and does not give the job up.
      LogWarning("the adapter did not arrive: ", status.message());
      stream_.Close();
      EndRun(/*orderly=*/false);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> OwnHost() const {
    if (!options_.advertise_host.empty()) return options_.advertise_host;
    ASSIGN_OR_RETURN(const Address learner, Address::Parse(options_.learner));
    return LocalAddressToward(learner.host);
  }

  void Send(uint64_t run, v1::WorkerMessage message) {
    message.set_run(run);
    stream_.Send(std::move(message));
  }

  absl::StatusOr<ShardLine> MeetShards(uint64_t id, const v1::StartRollout& start,
                                       const std::function<bool()>& cancelled) {
    ASSIGN_OR_RETURN(const std::string host, OwnHost());
    const ShardLine::Options options = {
        {start.shard(), ShardsOf(start.spec()), device_, host, options_.shard_timeout},
        /*needs_meeting=*/!options_.rank,
        cancelled};
    if (start.shard() > 0) return ShardLine::Join(options, start.meeting());
    return ShardLine::Open(options, [&](std::string ticket) {
      v1::WorkerMessage message;
      message.set_meeting(std::move(ticket));
      Send(id, std::move(message));
    });
  }

  absl::Status StartRun(uint64_t id, const v1::StartRollout& start) {
    EndRun(/*orderly=*/false);
    worker_.SetPhase("loading");
    const auto cancelled = [&] { return wanted_run_ != id || stop_requested_(); };
    std::optional<ShardLine> line;
    sharded_ = ShardsOf(start.spec()) > 1;
    if (sharded_) {
      ASSIGN_OR_RETURN(line, MeetShards(id, start, cancelled));
    }
    JobDevice& device = worker_.device_;
    ASSIGN_OR_RETURN(const JobDevice::Loaded loaded,
                     device.LoadForWorker(start.spec(), start.rows(), cancelled,
                                          line ? line->meeting() : std::nullopt));
    RolloutRun::Output output{std::bind_front(&Connection::Send, this, id),
                              std::bind_front(&Connection::Fail, this, id)};
    ASSIGN_OR_RETURN(auto run,
                     RolloutRun::Start(device, loaded, start, std::move(line), std::move(output)));
    v1::WorkerMessage message;
    message.mutable_ready()->set_fingerprint(loaded.model->fingerprint);
    message.mutable_ready()->set_capacity(run->capacity());
    SwapRun(std::move(run));
    worker_.SetPhase("generating");
    Send(id, std::move(message));
    return absl::OkStatus();
  }

  absl::StatusOr<at::Tensor> FetchAdapter(const v1::AdapterNotice& notice) {
    if (options_.rank) {
      const at::Tensor learners = worker_.device_.shared_adapter();
      if (!learners.defined()) return Fault("the learner has none");
      // The default stream orders this copy before the next update.
      return run_->takes_turns() ? learners : learners.clone();
    }
    if (!notice.ticket().empty()) {
      ASSIGN_OR_RETURN(const std::string host, OwnHost());
      ASSIGN_OR_RETURN(link_, AcceptLink(notice.ticket(), host));
    }
    if (link_ == nullptr) return Fault("the learner offered no link");
    at::Tensor flat = run_->NewStagingBuffer();
    Synchronize(device_);  // The link writes from a stream of its own.
    const absl::Duration timeout = absl::Seconds(notice.timeout_seconds());
    const auto transfer = [&] { return link_->Transfer(flat, timeout); };
    const bool must_pause = link_->UsesNccl() && sharded_;
    RETURN_IF_ERROR(must_pause ? run_->WhilePaused(timeout, transfer) : transfer());
    return flat;
  }

  absl::Status ReceiveAdapter(const v1::AdapterNotice& notice) {
    ASSIGN_OR_RETURN(at::Tensor flat, FetchAdapter(notice));
    if (AdapterChecksum(flat) != notice.checksum()) return Fault("its checksum is wrong");
    run_->StageAdapter(std::move(flat), notice.version());
    return absl::OkStatus();
  }

  // It is `orderly` if the leader has ended the run, and so all shards are there.
  void EndRun(bool orderly) {
    // The process of a learner is ended by the leader, which may first want to save.
    const absl::Duration wait =
        orderly || options_.rank ? options_.shard_timeout : options_.peer_timeout;
    if (run_ != nullptr && sharded_ && !run_->Stop(orderly, wait)) {
      options_.exit_at_once(
          Fault("another shard of this worker was lost, and did not finish a sum in ",
                absl::FormatDuration(wait)));
    }
    SwapRun(nullptr);
    link_.reset();
    worker_.device_.LeaveShards();
    worker_.SetPhase("idle");
  }

  // The old run ends outside the lock, since that waits for a decode step.
  void SwapRun(std::unique_ptr<RolloutRun> run) {
    absl::MutexLock lock(&run_mutex_);
    std::swap(run, run_);
    if (run == nullptr) return;
    worker_.earlier_tokens_ += run->status().generated_tokens();
    worker_.earlier_preemptions_ += run->status().preemptions();
  }

  void Fail(uint64_t run, const absl::Status& status) {
    if (IsDeviceFault(status)) {
      // The leader then sees a lost worker, not a failed job, and waits for the restarted one.
      absl::MutexLock lock(&worker_.mutex_);
      worker_.device_fault_.Update(status);
      return stream_.Close();
    }
    // If the cause is a lost shard, the leader hears of that first, and can name it.
    if (sharded_ && ExitCode(status) != 2) absl::SleepFor(absl::Milliseconds(300));
    if (wanted_run_ != run || stop_requested_()) return;
    if (options_.log_connections) LogError(status.message());
    v1::WorkerMessage message;
    *message.mutable_failed() = ToFailure(status);
    Send(run, std::move(message));
  }

  v1::WorkerMessage Heartbeat() {
    v1::WorkerMessage message;
    v1::WorkerStatus& status = *message.mutable_heartbeat();
    status.set_policy_version(-1);
    {
      absl::MutexLock lock(&run_mutex_);
      if (run_ != nullptr) status = run_->status();
      status.set_generated_tokens(status.generated_tokens() + worker_.earlier_tokens_);
      status.set_preemptions(status.preemptions() + worker_.earlier_preemptions_);
    }
    status.set_name(options_.name);
    status.set_device(device_.str());
    *status.mutable_memory() = MeasureMemory(device_);
    worker_.Report(status);
    return message;
  }

  Worker& worker_;
  const Options& options_;
  const at::Device device_;
  const std::function<bool()>& stop_requested_;
  std::atomic<uint64_t> wanted_run_ = 0;
  std::atomic<bool> sharded_ = false;
  absl::Mutex run_mutex_;  // The control thread changes run_, and takes this only then.
  std::unique_ptr<RolloutRun> run_;
  std::unique_ptr<AdapterLink> link_;
  LiveStream<v1::LeaderMessage, v1::WorkerMessage> stream_;
};

absl::Status Worker::Run(const std::function<bool()>& stop_requested) {
  ASSIGN_OR_RETURN(const auto channel, MakeChannel(options_.learner, options_.access));
  const auto stub = v1::RolloutService::NewStub(channel);
  bool waiting = false;
  while (!stop_requested()) {
    SetPhase("starting");
    grpc::ClientContext context;
    const auto call = stub->Work(&context);
    const bool heard = Connection(*this, call.get(), &context, stop_requested).Serve();
    if (stop_requested()) context.TryCancel();
    for (v1::LeaderMessage unread; call->Read(&unread);) {
    }
    const absl::Status status = FromGrpc(call->Finish());
    if (absl::MutexLock lock(&mutex_); !device_fault_.ok()) return device_fault_;
    if (ExitCode(status) == 2) return WithContext(status, "the learner refuses this worker");
    if ((heard || !waiting) && options_.log_connections && !stop_requested()) {
      LogInfo("waiting for the learner at ", options_.learner, ": ", status.message());
    }
    waiting = true;
    if (stop_requested()) break;
    absl::SleepFor(absl::Milliseconds(200));
    HelpReconnect(*channel);
  }
  return absl::OkStatus();
}

void Worker::SetPhase(const char* phase) {
  absl::MutexLock lock(&mutex_);
  if (absl::string_view(phase) != std::exchange(phase_, phase)) last_progress_ = absl::Now();
}

void Worker::Report(const v1::WorkerStatus& status) {
  absl::MutexLock lock(&mutex_);
  // A worker with nothing to decode is waiting for the learner, and is not stuck.
  const bool waiting = absl::string_view(phase_) != "loading" && status.decoding() == 0;
  if (waiting || status.generated_tokens() != status_.generated_tokens())
    last_progress_ = absl::Now();
  status_ = status;
}

v1::ClusterStatus Worker::status() const {
  absl::MutexLock lock(&mutex_);
  v1::ClusterStatus status;
  status.set_phase(phase_);
  status.set_seconds_since_progress(absl::ToDoubleSeconds(absl::Now() - last_progress_));
  status.set_policy_version(status_.policy_version());
  *status.add_workers() = status_;
  return status;
}

}  // namespace cohort
