#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "services/jobs/options.h"

namespace grpc {
class Service;
}

namespace cohort {

struct JobSummary;

// The durable queue with its API. Thread-safe.
//
//   JobServerOptions options;
//   AddJobServerFlags(command, options);  // cli/job_server_flags.h
//   ...
//   ASSIGN_OR_RETURN(const auto jobs, JobServer::Open(options));
//   ASSIGN_OR_RETURN(const auto server, RpcServer::Start(address, access, {jobs->service()}));
//   return jobs->Run(runner, StopOnSignal());
class JobServer {
 public:
  // Only one process at a time may hold a state folder. A job that was running is first in line.
  static absl::StatusOr<std::unique_ptr<JobServer>> Open(const JobServerOptions& options);
  ~JobServer();

  grpc::Service* service();

  // Runs jobs one after another on this thread, until `stop_requested`, which is polled on this
  // thread, is true. The running job then saves, and goes on at the next start.
  // Fails with a runner's kAborted, or if the store stays unwritable.
  absl::Status Run(const JobRunner& runner, const std::function<bool()>& stop_requested);

  // For Monitor::Options::jobs: every unfinished job and the latest finished ones, newest first.
  std::vector<JobSummary> Summaries() const;

 private:
  struct Parts;
  explicit JobServer(std::unique_ptr<Parts> parts);

  const std::unique_ptr<Parts> parts_;
};

}  // namespace cohort
