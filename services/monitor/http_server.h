#pragma once

#include <functional>
#include <map>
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

// Answers requests under a service's access rules. The token comes as a bearer token or, from a
// browser, as the password of Basic authentication.
class HttpServer {
 public:
  struct Reply {
    int status = 200;
    std::string content_type;
    std::string body;
    // If set, it makes the body in pieces. `write` gives false once the client has gone.
    std::function<void(const std::function<bool(absl::string_view)>& write)> stream;
  };

  struct Request {
    std::optional<User> user;  // Unset on an open route.
    std::multimap<std::string, std::string> query;
  };

  struct Post {
    std::string body;
    std::function<bool()> has_left;  // The client. It works until the reply has been written.
  };

  struct Route {
    std::string path;
    // Needs neither token nor certificate, which a cluster's probes cannot present.
    bool open = false;
    std::function<Reply(const Request&)> answer;
    // Answers POST in place of GET. A body of any content type is taken as it is.
    std::function<Reply(const Post&)> post;
  };

  static constexpr int kMaxBodyBytes = 32 << 20;

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(absl::string_view address,
                                                           const ServerAccess& access,
                                                           std::vector<Route> routes,
                                                           int threads = 8);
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
