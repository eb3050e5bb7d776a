#include "rollout/worker/worker.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include "cohort/v1/rollout.grpc.pb.h"
#include "rollout/worker/run_session.h"
#include "runtime/base/host.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"
#include "runtime/rpc/channel.h"
#include "runtime/rpc/live_stream.h"
#include "runtime/rpc/transport.h"

namespace cohort {

// One stream to the leader, and the runs that it has begun.
class Worker::Connection {
 public:
  using Call = grpc::ClientReaderWriter<v1::WorkerMessage, v1::LeaderMessage>;

  Connection(Worker& worker, Call* call, grpc::ClientContext* context,
             const std::function<bool()>& stop_requested)
      : worker_(worker),
        options_(worker.options_),
        device_(worker.device_.device()),
        context_{options_,
                 worker.device_,
                 worker.loop_,
                 stop_requested,
                 [this](v1::WorkerMessage message) { stream_.Send(std::move(message)); },
                 [this](const absl::Status& fault) { Close(fault); }},
        stream_(call, context, options_.peer_timeout, [this] { return Heartbeat(); }) {}

  // Returns whether the leader was ever heard.
  bool Serve() {
    v1::WorkerMessage greeting;
    v1::WorkerHello& hello = *greeting.mutable_hello();
    hello.set_protocol(v1::PROTOCOL_CURRENT);
    hello.set_name(options_.name);
    hello.set_device(device_.str());
    if (options_.rank) hello.set_rank(*options_.rank);
    hello.set_host(HostName());
    hello.set_speed(options_.speed);
    stream_.Send(std::move(greeting));

    bool heard = false;
    for (v1::LeaderMessage message; stream_.Read(&message) && !context_.stop_requested();) {
      if (!std::exchange(heard, true) && options_.log_connections)
        LogInfo("connected to ", options_.learner);
      Pass(message);
      std::erase_if(runs_, [](const auto& run) { return run.second.is_over(); });
      const auto is_loading = [](const auto& run) { return run.second.loading(); };
      worker_.SetPhase(runs_.empty()                            ? "idle"
                       : std::ranges::all_of(runs_, is_loading) ? "loading"
                                                                : "generating");
    }
    for (auto& [id, run] : runs_) run.End(/*orderly=*/false);
    stream_.Close();
    runs_.clear();
    return heard;
  }

 private:
  void Pass(v1::LeaderMessage& message) {
    const uint64_t id = message.run();
    if (message.has_start()) {
      runs_.try_emplace(id, id, std::move(*message.mutable_start()), context_);
    } else if (const auto run = runs_.find(id); run != runs_.end()) {
      message.has_end() ? run->second.End(/*orderly=*/true) : run->second.Obey(std::move(message));
    }
  }

  void Close(const absl::Status& device_fault) {
    absl::MutexLock lock(&worker_.mutex_);
    worker_.device_fault_.Update(device_fault);
    stream_.Close();
  }

  v1::WorkerMessage Heartbeat() {
    v1::WorkerMessage message;
    v1::WorkerStatus& status = *message.mutable_heartbeat() = worker_.loop_.status();
    status.set_name(options_.name);
    status.set_device(device_.str());
    *status.mutable_memory() = MeasureMemory(device_);
    worker_.Report(status);
    return message;
  }

  Worker& worker_;
  const Options& options_;
  const at::Device device_;
  RunSession::Context context_;
  std::map<uint64_t, RunSession> runs_;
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
  const bool waiting =
      absl::string_view(phase_) != "loading" && (status.decoding() == 0 || status.awaits_turn());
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
