#include "learner/cluster/services.h"

#include "cohort/v1/rank.grpc.pb.h"
#include "cohort/v1/rollout.grpc.pb.h"
#include "runtime/rpc/live_stream.h"
#include "runtime/rpc/transport.h"

namespace cohort {
namespace {

// Passes a stream's hello, its messages and its end to `peers`.
template <typename Peers, typename In, typename Out>
grpc::Status Serve(Peers& peers, absl::Duration timeout, grpc::ServerContext* context,
                   grpc::ServerReaderWriter<Out, In>* call, const StreamCheck& still_allowed = {}) {
  LiveStream<In, Out> stream(call, context, timeout, [] { return Out(); });
  In message;
  while (!message.has_hello()) {
    if (!stream.Read(&message)) return grpc::Status::CANCELLED;
  }
  const auto peer = peers.Join(message.hello(), [&](Out out) { stream.Send(std::move(out)); });
  if (!peer.ok()) return ToGrpc(peer.status());
  absl::Status status;
  while (status.ok() && stream.Read(&message)) {
    if (still_allowed) status = still_allowed(*context);
    if (status.ok()) status = peers.Receive(*peer, message);
  }
  peers.Leave(*peer, stream.timed_out() ? "it was silent for " + absl::FormatDuration(timeout)
                                        : "its connection closed");
  return ToGrpc(status);
}

class RankService : public v1::RankService::Service {
 public:
  RankService(RankGroup& ranks, absl::Duration timeout) : ranks_(ranks), timeout_(timeout) {}

  grpc::Status Follow(grpc::ServerContext* context,
                      grpc::ServerReaderWriter<v1::RankCommand, v1::RankReply>* call) override {
    return Serve(ranks_, timeout_, context, call);
  }

 private:
  RankGroup& ranks_;
  const absl::Duration timeout_;
};

class RolloutService : public v1::RolloutService::Service {
 public:
  RolloutService(WorkerHub& workers, absl::Duration timeout, StreamCheck still_allowed)
      : workers_(workers), timeout_(timeout), still_allowed_(std::move(still_allowed)) {}

  grpc::Status Work(grpc::ServerContext* context,
                    grpc::ServerReaderWriter<v1::LeaderMessage, v1::WorkerMessage>* call) override {
    return Serve(workers_, timeout_, context, call, still_allowed_);
  }

 private:
  WorkerHub& workers_;
  const absl::Duration timeout_;
  const StreamCheck still_allowed_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeRankService(RankGroup& ranks, absl::Duration timeout) {
  return std::make_shared<RankService>(ranks, timeout);
}

std::shared_ptr<grpc::Service> MakeRolloutService(WorkerHub& workers, absl::Duration timeout,
                                                  StreamCheck still_allowed) {
  return std::make_shared<RolloutService>(workers, timeout, std::move(still_allowed));
}

}  // namespace cohort
