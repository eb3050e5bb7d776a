#include "learner/cluster/follower.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include "absl/time/clock.h"
#include "cohort/v1/rank.grpc.pb.h"
#include "runtime/base/status.h"
#include "runtime/base/version.h"
#include "runtime/rpc/channel.h"
#include "runtime/rpc/failure.h"
#include "runtime/rpc/live_stream.h"
#include "runtime/rpc/transport.h"

namespace cohort {

void Follow(const LocalRank& local, const std::string& leader, const ClientAccess& access,
            const Deadlines& deadlines, const std::function<bool()>& stop_requested,
            const std::function<void(const absl::Status&)>& end) {
  const auto channel = MakeChannel(leader, access);
  if (!channel.ok()) end(channel.status());
  const auto stub = v1::RankService::NewStub(*channel);
  grpc::ClientContext context;
  const auto call = stub->Follow(&context);
  LiveStream<v1::RankCommand, v1::RankReply> stream(call.get(), &context, deadlines.heartbeat, [&] {
    v1::RankReply heartbeat;
    *heartbeat.mutable_heartbeat() = local.memory();
    return heartbeat;
  });
  v1::RankReply greeting;
  greeting.mutable_hello()->set_rank(local.rank);
  greeting.mutable_hello()->set_release(std::string(Version()));
  greeting.mutable_hello()->set_device(local.device);
  greeting.mutable_hello()->set_speed(local.speed);
  stream.Send(std::move(greeting));

  std::atomic<bool> interrupted = false;
  ThreadPool executor(1);
  absl::Time leave_at = absl::InfiniteFuture();
  v1::ComputeGradient parts;
  for (v1::RankCommand command; stream.Read(&command);) {
    if (command.has_exit()) end(command.exit().empty() ? absl::OkStatus() : Fault(command.exit()));
    if (stop_requested()) leave_at = std::min(leave_at, absl::Now() + absl::Seconds(15));
    if (absl::Now() > leave_at) end(Fault("stopped by a signal"));
    if (command.kind_case() == v1::RankCommand::KIND_NOT_SET) continue;
    if (command.has_compute_part()) {
      parts.MergeFrom(command.compute_part());
      continue;
    }
    if (command.has_compute()) command.mutable_compute()->MergeFrom(std::exchange(parts, {}));
    interrupted = command.has_interrupt();
    if (command.has_interrupt()) continue;
    executor.Run([&, command = std::move(command)]() mutable {
      auto result = local.execute(std::move(command), [&] { return interrupted.load(); });
      v1::RankReply reply;
      if (result.ok()) {
        *reply.mutable_result() = *std::move(result);
      } else {
        *reply.mutable_failed() = ToFailure(result.status());
      }
      stream.Send(std::move(reply));
    });
  }
  const absl::Status cause = FromGrpc(call->Finish());
  end(ExitCode(cause) == 2
          ? cause
          : Fault("learner rank 0 was lost: ",
                  stream.timed_out()
                      ? "it was silent for " + absl::FormatDuration(deadlines.heartbeat)
                      : std::string(cause.message())));
  std::abort();
}

}  // namespace cohort
