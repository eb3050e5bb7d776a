#pragma once

#include <memory>

#include "learner/cluster/rank_group.h"
#include "learner/cluster/worker_hub.h"

namespace grpc {
class Service;
}

// The gRPC ends of the streams that ranks and workers open. A peer that is silent for `timeout` is
// lost. The first argument must outlive the service.
namespace cohort {

std::shared_ptr<grpc::Service> MakeRankService(RankGroup& ranks, absl::Duration timeout);
std::shared_ptr<grpc::Service> MakeRolloutService(WorkerHub& workers, absl::Duration timeout);

}  // namespace cohort
