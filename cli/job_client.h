#pragma once

#include <grpcpp/channel.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cohort/v1/job_service.grpc.pb.h"
#include "runtime/rpc/access.h"

namespace cohort {

// Calls the job API, and tries again while the service is out of reach.
class JobClient {
 public:
  using Stub = v1::JobService::Stub;

  // A call gives up once the service has been out of reach or silent for `patience`.
  static absl::StatusOr<JobClient> Create(const std::string& address, const ClientAccess& access,
                                          absl::Duration patience);

  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                          Reply*),
                             const Request& request) const {
    Reply reply;
    const absl::Status status = CallUnary([&](grpc::ClientContext& context) {
      return (stub_.get()->*method)(&context, request, &reply);
    });
    if (!status.ok()) return status;
    return reply;
  }

  absl::StatusOr<v1::Job> Get(const std::string& id) const;

  // Shows each update once, and returns the finished job. When the connection is lost, it waits up
  // to `outage` for the service to come back.
  absl::StatusOr<v1::Job> Watch(const std::string& id, absl::Duration outage,
                                const std::function<void(const v1::WatchJobResponse&)>& show) const;

  // Returns the files' paths. They appear only once all have arrived. Without `replace`, a file
  // that is there with other contents is an error.
  absl::StatusOr<std::vector<std::filesystem::path>> Download(const std::string& id,
                                                              const std::filesystem::path& folder,
                                                              bool replace) const;

  // The same for a copy of the job store.
  absl::StatusOr<std::vector<std::filesystem::path>> BackUp(const std::filesystem::path& folder,
                                                            bool replace) const;

 private:
  JobClient(std::string address, std::shared_ptr<grpc::Channel> channel, absl::Duration patience)
      : address_(std::move(address)),
        channel_(std::move(channel)),
        stub_(v1::JobService::NewStub(channel_)),
        patience_(patience) {}

  absl::Status CallUnary(const std::function<grpc::Status(grpc::ClientContext&)>& call) const;
  // `attempt` may move `deadline` on.
  absl::Status Retry(const absl::Time& deadline,
                     const std::function<absl::Status()>& attempt) const;

  std::string address_;
  std::shared_ptr<grpc::Channel> channel_;
  std::unique_ptr<Stub> stub_;
  absl::Duration patience_;
};

}  // namespace cohort
