#pragma once

#include <map>
#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "cohort/v1/environment.pb.h"
#include "cohort/v1/job.pb.h"

namespace grpc {
class Channel;
class ClientContext;
}  // namespace grpc

namespace cohort {

// The client of an EnvironmentService. Thread-safe.
class Environment {
 public:
  // One episode's stream, for one thread at a time. Destroying it ends the episode.
  class Stream {
   public:
    virtual ~Stream() = default;

    // kUnavailable means that the server has lost the episode, and any other error that it failed.
    virtual absl::StatusOr<v1::PlayResponse> Ask(const v1::PlayRequest& request) = 0;
  };

  // `spec` has the server's address and token.
  explicit Environment(const v1::EnvironmentSpec& spec);
  // All streams must be gone.
  ~Environment();

  // Tries a server that is out of reach for a few seconds.
  absl::StatusOr<v1::DescribeResponse> Describe(const std::function<bool()>& cancelled);
  std::unique_ptr<Stream> Open();
  // Makes the requests under way, and all later ones, fail soon.
  void Cancel();

 private:
  class GrpcStream;

  void Authorize(grpc::ClientContext& context) const;
  void SetDeadline(grpc::ClientContext* stream, absl::Time deadline);
  // A gRPC stream has a deadline only as a whole, so this cancels those that are late with a reply.
  void Watch();

  const v1::EnvironmentSpec spec_;
  const std::shared_ptr<grpc::Channel> channel_;
  absl::Mutex mutex_;
  std::map<grpc::ClientContext*, absl::Time> deadlines_ ABSL_GUARDED_BY(mutex_);
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread watcher_;
};

}  // namespace cohort
