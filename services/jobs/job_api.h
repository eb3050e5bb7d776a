#pragma once

#include <memory>

#include "services/jobs/options.h"

namespace grpc {
class Service;
}

namespace cohort {

class Admission;
class JobQueue;

// JobService over a queue. The queue and the admission rules must outlive it.
std::shared_ptr<grpc::Service> MakeJobApi(JobQueue& queue, const Admission& admission,
                                          const JobServerOptions& options);

}  // namespace cohort
