#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/rpc/access.h"

namespace grpc {
class Server;
class ServerContext;
class Service;
}  // namespace grpc

namespace cohort {

// Who makes a call, if they may call `service`, as in "cohort.v1.JobService". The server has asked
// that before the handler runs. A stream asks again, as its caller may since have lost the right.
absl::StatusOr<User> CallerOf(const grpc::ServerContext& call, const ServerAccess& access,
                              absl::string_view service);

// A gRPC server with health checks and reflection. The access rules cover every method.
class RpcServer {
 public:
  // The services must outlive the server. A port that is in use is an error.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(
      absl::string_view address, const ServerAccess& access,
      const std::vector<grpc::Service*>& services);

  // Gives calls a second to end, cancels the rest, and waits for their handlers to return.
  ~RpcServer();

  // With the port that was picked, if 0 was asked for.
  const Address& address() const { return address_; }
  int port() const { return address_.port; }

 private:
  RpcServer(std::unique_ptr<grpc::Server> server, Address address);

  const std::unique_ptr<grpc::Server> server_;
  const Address address_;
};

}  // namespace cohort
