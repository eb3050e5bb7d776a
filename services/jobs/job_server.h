#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/job_service.pb.h"
#include "services/jobs/options.h"

namespace grpc {
class Service;
}

namespace cohort {

// The durable queue with its API. Thread-safe.
class JobServer {
 public:
  // Only one process at a time may hold a state folder. Jobs that were running are first in line.
  static absl::StatusOr<std::unique_ptr<JobServer>> Open(const JobServerOptions& options);
  ~JobServer();

  grpc::Service* service();

  // Runs jobs until `stop_requested`, which is polled on this thread, is true. The running jobs
  // then save, and go on at the next start. Fails with a runner's kAborted, or if the store stays
  // unwritable.
  absl::Status Run(const JobRunner& runner, const std::function<bool()>& stop_requested);

  // For the monitor. Of a user's jobs, or with "" of all: every unfinished one and the latest
  // finished ones, newest first. They are empty if the store cannot be read.
  std::vector<v1::Job> Recent(const std::string& user) const;
  v1::GetUsageResponse Usage() const;
  int64_t LastFailure() const;
  bool Lacks(const std::string& id) const;

 private:
  struct Parts;
  explicit JobServer(std::unique_ptr<Parts> parts);

  const std::unique_ptr<Parts> parts_;
};

}  // namespace cohort
