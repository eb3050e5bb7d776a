#include "rollout/worker/worker.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include "cohort/v1/rollout.grpc.pb.h"
#include "rollout/worker/run_session.h"
#include "runtime/base/host.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/version.h"
#include "runtime/device/device.h"
#include "runtime/rpc/channel.h"
#include "runtime/rpc/transport.h"

namespace cohort {

v1::WorkerMessage Worker::Hello() const {
  v1::WorkerMessage message;
  v1::WorkerHello& hello = *message.mutable_hello();
  hello.set_protocol(v1::PROTOCOL_CURRENT);
  hello.set_release(std::string(Version()));
  hello.set_name(options_.name);
  hello.set_device(device_.device().str());
  if (options_.rank) hello.set_rank(*options_.rank);
  hello.set_host(HostName());
  hello.set_speed(options_.speed);
  return message;
}

v1::WorkerMessage Worker::Heartbeat() {
  v1::WorkerMessage message;
  v1::WorkerStatus& status = *message.mutable_heartbeat() = loop_.status();
  status.set_name(options_.name);
  status.set_device(device_.device().str());
  *status.mutable_memory() = MeasureMemory(device_.device());
  state_.Report(status);
  return message;
}

bool Worker::Serve(LeaderStream& stream, const std::function<bool()>& stop_requested) {
  const auto send = [&](v1::WorkerMessage message) { stream.Send(std::move(message)); };
  const auto close = [&](const absl::Status& device_fault) {
    state_.AddDeviceFault(device_fault);
    stream.Close();
  };
  RunSession::Context context{options_, device_, loop_, stop_requested, send, close};
  const auto begin = [&](uint64_t id, v1::StartRollout start) {
    return std::make_unique<RunSession>(id, std::move(start), context);
  };
  bool heard = false;
  const auto on_first_message = [&] {
    heard = true;
    if (!options_.quiet) LogInfo("connected to ", options_.learner);
  };
  stream.Send(Hello());
  ServeRuns(stream, state_, {begin, stop_requested, on_first_message});
  return heard;
}

absl::Status Worker::Run(const std::function<bool()>& stop_requested) {
  ASSIGN_OR_RETURN(const auto channel, MakeChannel(options_.learner, options_.access));
  const auto stub = v1::RolloutService::NewStub(channel);
  bool waiting = false;
  while (!stop_requested()) {
    state_.SetPhase("starting");
    grpc::ClientContext context;
    const auto call = stub->Work(&context);
    bool heard = false;
    {
      LeaderStream stream(call.get(), &context, options_.peer_timeout,
                          [this] { return Heartbeat(); });
      heard = Serve(stream, stop_requested);
    }
    if (stop_requested()) context.TryCancel();
    for (v1::LeaderMessage unread; call->Read(&unread);) {
    }
    const absl::Status status = FromGrpc(call->Finish());
    RETURN_IF_ERROR(state_.device_fault());
    if (ExitCode(status) == 2)
      return WithContext(status,
                         "the learner refuses this worker of Cohort " + std::string(Version()));
    if ((heard || !waiting) && !options_.quiet && !stop_requested()) {
      LogInfo("waiting for the learner at ", options_.learner, ": ", status.message());
    }
    waiting = true;
    if (stop_requested()) break;
    absl::SleepFor(absl::Milliseconds(200));
    HelpReconnect(*channel);
  }
  return absl::OkStatus();
}

}  // namespace cohort
