#pragma once

#include <memory>

#include "learner/cluster/rank_group.h"
#include "learner/cluster/worker_hub.h"

namespace grpc {
class ServerContext;
class Service;
}  // namespace grpc

// The gRPC ends of the streams that ranks and workers open. A peer that is silent for `timeout` is
// lost. The first argument must outlive the service.
namespace cohort {

std::shared_ptr<grpc::Service> MakeRankService(RankGroup& ranks, absl::Duration timeout);
// If given, `still_allowed` is asked with each message, and ends the stream with its error.
using StreamCheck = std::function<absl::Status(const grpc::ServerContext&)>;
std::shared_ptr<grpc::Service> MakeRolloutService(WorkerHub& workers, absl::Duration timeout,
                                                  StreamCheck still_allowed = {});

}  // namespace cohort
