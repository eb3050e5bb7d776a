#include "services/monitor/http_server.h"

#include <httplib.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "runtime/base/status.h"
#include "services/monitor/http_client_socket.h"

namespace cohort {
namespace {

constexpr int kTimeoutSeconds = 5;
constexpr absl::Duration kBodyTimeout = absl::Minutes(2);

std::unique_ptr<httplib::Server> MakeServer(const ServerAccess& access) {
  if (!access.tls()) return std::make_unique<httplib::Server>();
  return std::make_unique<httplib::SSLServer>([&](SSL_CTX& context) {
    SSL_CTX_set_min_proto_version(&context, TLS1_2_VERSION);
    if (!access.tls_client_ca.empty()) {
      // A certificate that is given must be good; whether one is needed depends on the path.
      SSL_CTX_set_verify(&context, SSL_VERIFY_PEER, nullptr);
      constexpr unsigned char kSessionName[] = "cohort";  // Resuming a session fails without one.
      SSL_CTX_set_session_id_context(&context, kSessionName, sizeof(kSessionName));
      if (SSL_CTX_load_verify_file(&context, access.tls_client_ca.c_str()) != 1) return false;
    }
    return SSL_CTX_use_certificate_chain_file(&context, access.tls_cert.c_str()) == 1 &&
           SSL_CTX_use_PrivateKey_file(&context, access.tls_key.c_str(), SSL_FILETYPE_PEM) == 1;
  });
}

std::optional<User> Identify(const ServerAccess& access, const httplib::Request& request) {
  std::string authorization = request.get_header_value("Authorization"), login;
  constexpr absl::string_view kBasic = "Basic ";
  if (absl::StartsWithIgnoreCase(authorization, kBasic) &&
      absl::Base64Unescape(authorization.substr(kBasic.size()), &login)) {
    authorization = "Bearer " + login.substr(login.find(':') + 1);
  }
  std::array<char, 256> name = {};
  int length = 0;
  if (!access.tls_client_ca.empty()) {
    length =
        X509_NAME_get_text_by_NID(X509_get_subject_name(SSL_get0_peer_certificate(request.ssl)),
                                  NID_commonName, name.data(), name.size());
  }
  return access.Identify(authorization, absl::string_view(name.data(), std::max(length, 0)));
}

HttpServer::Reply NoSuchPage(const std::vector<HttpServer::Route>& routes) {
  std::string text = "There is no such page. There are:\n";
  for (const HttpServer::Route& route : routes) absl::StrAppend(&text, route.path, "\n");
  return {404, "text/plain", text};
}

bool NamesLoopback(const std::string& host) {
  absl::StatusOr<Address> address = Address::Parse(host);
  if (!address.ok()) address = Address::Parse(host + ":80");
  return address.ok() && address->IsLoopback();
}

HttpServer::Reply Text(int status, const char* text) { return {status, "text/plain", text}; }

void Send(HttpServer::Reply reply, httplib::Response& response) {
  response.status = reply.status;
  const std::string type = reply.content_type + "; charset=utf-8";
  if (!reply.stream) return response.set_content(reply.body, type);
  response.set_chunked_content_provider(
      type, [stream = std::move(reply.stream)](size_t, httplib::DataSink& sink) {
        // An empty chunk would end the body.
        stream([&](absl::string_view text) {
          return text.empty() ? sink.is_writable() : sink.write(text.data(), text.size());
        });
        sink.done();
        return true;
      });
}

// For a request whose body may be unread.
void SendAndDrain(HttpServer::Reply reply, const HttpClientSocket& client,
                  httplib::Response& response) {
  response.status = reply.status;
  response.set_content_provider(
      reply.body.size(), reply.content_type + "; charset=utf-8",
      [body = reply.body, client](size_t, size_t, httplib::DataSink& sink) {
        const bool written = sink.write(body.data(), body.size());
        client.Drain();
        return written;
      });
}

HttpServer::Reply TooLarge() { return Text(413, "The request is over 32 MiB.\n"); }

HttpClientSocket SocketOf(const httplib::Request& request) {
  return HttpClientSocket::Find(request.local_port, request.remote_addr, request.remote_port);
}

bool HasBody(const httplib::Request& request) {
  return request.has_header("Content-Length") || request.has_header("Transfer-Encoding");
}

// The library's own limit holds neither for chunks nor for what it unpacks.
void TakePost(const HttpServer::Route& route, const httplib::Request& request,
              httplib::Response& response, const httplib::ContentReader& read) {
  const HttpClientSocket client = SocketOf(request);
  HttpServer::Post post = {.has_left = [client] { return client.HasLeft(); }};
  const absl::Time deadline = absl::Now() + kBodyTimeout;
  bool fits = true;
  const bool is_whole = read([&](const char* bytes, size_t size) {
    fits = post.body.size() + size <= HttpServer::kMaxBodyBytes;
    if (fits) post.body.append(bytes, size);
    return fits && absl::Now() < deadline;
  });
  if (is_whole) return Send(route.post(post), response);
  SendAndDrain(fits ? Text(400, "The body is broken, or came too slowly.\n") : TooLarge(), client,
               response);
}

std::optional<HttpServer::Reply> RefusalOfBody(const httplib::Request& request) {
  if (!HasBody(request)) return Text(411, "The request has no body.\n");
  if (!request.has_header("Content-Length")) return std::nullopt;
  uint64_t length = 0;
  if (!absl::SimpleAtoi(request.get_header_value("Content-Length"), &length))
    return Text(400, "The Content-Length is no number.\n");
  return length > HttpServer::kMaxBodyBytes ? std::optional(TooLarge()) : std::nullopt;
}

// Nothing for a POST that may go on to have its body read.
std::optional<HttpServer::Reply> Answer(const ServerAccess& access,
                                        const std::vector<HttpServer::Route>& routes,
                                        const httplib::Request& request) {
  const auto route = std::ranges::find(routes, request.path, &HttpServer::Route::path);
  const bool posts = route != routes.end() && route->post;
  if (posts && request.method != "POST") return Text(405, "Use POST.\n");
  if (!posts && request.method != "GET" && request.method != "HEAD") return Text(405, "Use GET.\n");
  if (route != routes.end() && route->open) return route->answer({});
  if (!access.tls_client_ca.empty() && SSL_get0_peer_certificate(request.ssl) == nullptr) {
    return Text(403, "This needs a client certificate.\n");
  }
  const std::optional<User> user = Identify(access, request);
  if (!user) {
    return Text(401, "This needs the service's token. In a browser, give it as the password.\n");
  }
  // Only loopback guards this server, and any website can point a name of its own at loopback.
  if (access.token.empty() && !access.users && !access.tls() && !access.insecure &&
      request.has_header("Host") && !NamesLoopback(request.get_header_value("Host"))) {
    return Text(403, "Without a token, this answers only to localhost.\n");
  }
  if (posts) return RefusalOfBody(request);
  return route == routes.end() ? NoSuchPage(routes) : route->answer({user, request.params});
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(absl::string_view text,
                                                              const ServerAccess& access,
                                                              std::vector<Route> routes,
                                                              int threads) {
  ASSIGN_OR_RETURN(const Address address, Address::Parse(text));
  RETURN_IF_ERROR(access.Check(address));
  std::unique_ptr<httplib::Server> server = MakeServer(access);
  if (!server->is_valid()) return InputError("cannot serve HTTPS with ", access.tls_cert.string());

  server->new_task_queue = [threads] { return new httplib::ThreadPool(threads); };
  server->set_read_timeout(kTimeoutSeconds);
  server->set_write_timeout(kTimeoutSeconds);
  // An open connection holds a thread, and would keep the probes and the shutdown waiting.
  server->set_keep_alive_max_count(1);
  server->set_keep_alive_timeout(2);
  server->set_tcp_nodelay(true);  // A stream's tokens must not wait for an acknowledgement.
  // The library's default is SO_REUSEPORT, under which two services would silently share a port.
  const auto listener = std::make_shared<socket_t>(INVALID_SOCKET);
  server->set_socket_options([listener](socket_t socket) {
    *listener = socket;
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  });
  for (const Route& route : routes) {
    if (!route.post) continue;
    server->Post(route.path, [route](const httplib::Request& request, httplib::Response& response,
                                     const httplib::ContentReader& read) {
      TakePost(route, request, response, read);
    });
  }
  server->set_pre_routing_handler([access, routes = std::move(routes)](
                                      const httplib::Request& request,
                                      httplib::Response& response) {
    response.set_header("Cache-Control", "no-store");
    response.set_header("X-Content-Type-Options", "nosniff");
    // The library would answer a browser with Brotli at its slowest setting, read a body as a form
    // if curl calls it one, and cut a reply to a range.
    auto& changed = const_cast<httplib::Request&>(request);
    for (const char* name : {"Accept-Encoding", "Content-Type"}) changed.headers.erase(name);
    changed.ranges.clear();
    const std::optional<Reply> reply = Answer(access, routes, request);
    if (!reply) return httplib::Server::HandlerResponse::Unhandled;
    if (HasBody(request) && !reply->body.empty()) {
      SendAndDrain(*reply, SocketOf(request), response);
    } else {
      Send(*reply, response);
    }
    if (reply->status == 401) response.set_header("WWW-Authenticate", "Basic realm=\"Cohort\"");
    if (reply->status == 405)
      response.set_header("Allow", absl::StrContains(reply->body, "POST") ? "POST" : "GET, HEAD");
    return httplib::Server::HandlerResponse::Handled;
  });

  errno = 0;
  int port = address.port;
  if (port == 0) {
    port = server->bind_to_any_port(address.host);
  } else if (!server->bind_to_port(address.host, port)) {
    port = -1;
  }
  if (port < 0) {
    return InputError("cannot serve HTTP on ", address.ToString(), ": ",
                      errno != 0 ? std::strerror(errno) : "the host is not known",
                      ". Choose another with --http.");
  }
  // The library queues five connections, and a client that finds no room tries again after a
  // second.
  ::listen(*listener, SOMAXCONN);
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(server), port));
}

HttpServer::HttpServer(std::unique_ptr<httplib::Server> server, int port)
    : server_(std::move(server)), port_(port), thread_([this] { server_->listen_after_bind(); }) {
  // stop() does nothing to a server that has not begun to listen.
  const absl::Time deadline = absl::Now() + absl::Seconds(30);
  while (!server_->is_running() && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(1));
}

HttpServer::~HttpServer() {
  server_->stop();
  thread_.join();
}

}  // namespace cohort
