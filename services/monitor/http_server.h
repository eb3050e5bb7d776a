#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/rpc/access.h"

namespace httplib {
class Server;
}

namespace cohort {

// Answers GET requests under a service's access rules. The token comes as a bearer token or, from a
// browser, as the password of Basic authentication.
class HttpServer {
 public:
  struct Reply {
    int status = 200;
    std::string content_type;
    std::string body;
  };

  struct Route {
    std::string path;
    // Needs neither token nor certificate, which a cluster's probes cannot present.
    bool open = false;
    std::function<Reply()> answer;
  };

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(absl::string_view address,
                                                           const ServerAccess& access,
                                                           std::vector<Route> routes);
  // Waits for the requests under way.
  ~HttpServer();

  int port() const { return port_; }

 private:
  HttpServer(std::unique_ptr<httplib::Server> server, int port);

  std::unique_ptr<httplib::Server> server_;
  int port_;
  std::thread thread_;
};

}  // namespace cohort
