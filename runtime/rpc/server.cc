#include "runtime/rpc/server.h"

#include <grpc/grpc_security.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <mutex>
#include <span>
#include <string>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/rpc/transport.h"

namespace cohort {
namespace {

absl::string_view SliceText(const grpc_slice& slice) {
  return {reinterpret_cast<const char*>(GRPC_SLICE_START_PTR(slice)), GRPC_SLICE_LENGTH(slice)};
}

absl::StatusOr<User> Authorize(const ServerAccess& access, absl::string_view authorization,
                               absl::string_view certificate, absl::string_view service) {
  std::optional<User> user = access.Identify(authorization, certificate);
  if (!user) {
    return absl::UnauthenticatedError(
        authorization.empty() ? "the service needs a token. Pass --token-file or set COHORT_TOKEN."
                              : "the service does not accept this token. It needs a token from its "
                                "owner: pass --token-file or set COHORT_TOKEN.");
  }
  const bool is_worker = user->role == User::kWorker;
  if (user->is_admin() || absl::StartsWith(service, "grpc.") ||
      service == (is_worker ? "cohort.v1.RolloutService" : "cohort.v1.JobService"))
    return *std::move(user);
  return absl::PermissionDeniedError(
      absl::StrCat(user->name, is_worker ? " has the role worker, which cannot use the job API"
                                         : " has the role user, which cannot join as a worker"));
}

// Runs on each call's headers, before any message is read.
void Authenticate(void* access, grpc_auth_context* peer, const grpc_metadata* headers, size_t count,
                  grpc_process_auth_metadata_done_cb done, void* call) {
  absl::string_view authorization;
  absl::string_view method;
  for (const grpc_metadata& header : std::span(headers, count)) {
    if (SliceText(header.key) == ":path") method = SliceText(header.value);
    if (SliceText(header.key) == "authorization") authorization = SliceText(header.value);
  }
  const auto& rules = *static_cast<const ServerAccess*>(access);
  absl::string_view service = absl::StripPrefix(method, "/");
  service = service.substr(0, service.find('/'));
  grpc_auth_property_iterator names =
      grpc_auth_context_find_properties_by_name(peer, GRPC_X509_CN_PROPERTY_NAME);
  const grpc_auth_property* const name = grpc_auth_property_iterator_next(&names);
  const absl::Status status =
      rules.default_token && absl::StartsWith(service, "grpc.")  // Health and reflection.
          ? absl::OkStatus()
          : Authorize(rules, authorization,
                      name ? absl::string_view(name->value, name->value_length) : "", service)
                .status();
  done(call, nullptr, 0, nullptr, 0, static_cast<grpc_status_code>(status.raw_code()),
       status.ok() ? nullptr : std::string(status.message()).c_str());
}

// Built on gRPC's C interface, because the C++ one checks headers only under TLS.
class Credentials final : public grpc::ServerCredentials {
 public:
  explicit Credentials(ServerAccess access) : access_(std::move(access)) {}

  absl::Status ReadFiles() {
    if (!access_.tls()) return absl::OkStatus();
    ASSIGN_OR_RETURN(cert_, ReadFile(access_.tls_cert));
    ASSIGN_OR_RETURN(key_, ReadFile(access_.tls_key));
    if (access_.tls_client_ca.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(client_ca_, ReadFile(access_.tls_client_ca));
    return absl::OkStatus();
  }

  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>&) override {}

 private:
  grpc_server_credentials* Create() const {
    if (!access_.tls()) return grpc_insecure_server_credentials_create();
    grpc_ssl_pem_key_cert_pair pair = {key_.c_str(), cert_.c_str()};
    const bool mutual = !access_.tls_client_ca.empty();
    return grpc_ssl_server_credentials_create_ex(
        mutual ? client_ca_.c_str() : nullptr, &pair, 1,
        mutual ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
               : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
        nullptr);
  }

  int AddPortToServer(const std::string& address, grpc_server* server) override {
    grpc_server_credentials* const credentials = Create();
    const auto destroy = [](void* access) { delete static_cast<ServerAccess*>(access); };
    grpc_server_credentials_set_auth_metadata_processor(
        credentials, {Authenticate, destroy, new ServerAccess(access_)});
    const int port = grpc_server_add_http2_port(server, address.c_str(), credentials);
    grpc_server_credentials_release(credentials);
    return port;
  }

  const ServerAccess access_;
  std::string cert_;
  std::string key_;
  std::string client_ca_;
};

// gRPC does not say why it cannot listen, so the attempt is repeated by hand.
absl::Status ListenError(const Address& address) {
  const std::string what = absl::StrCat("cannot listen on ", address.ToString());
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int error = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found)) {
    return InputError(what, ": ", gai_strerror(error));
  }
  const int fd = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const absl::Cleanup release = [&] {
    freeaddrinfo(found);
    if (fd >= 0) close(fd);
  };
  if (fd >= 0 && bind(fd, found->ai_addr, found->ai_addrlen) == 0) return Fault(what);
  if (errno == EADDRINUSE) return Fault(what, ": the port is in use");
  return InputError(what, ": ", std::generic_category().message(errno));
}

}  // namespace

absl::StatusOr<User> CallerOf(const grpc::ServerContext& call, const ServerAccess& access,
                              absl::string_view service) {
  absl::string_view authorization, certificate;
  for (const auto& [key, value] : call.client_metadata()) {
    if (key == "authorization") authorization = {value.data(), value.size()};
  }
  if (const auto peer = call.auth_context()) {
    const auto names = peer->FindPropertyValues(GRPC_X509_CN_PROPERTY_NAME);
    if (!names.empty()) certificate = {names[0].data(), names[0].size()};
  }
  return Authorize(access, authorization, certificate, service);
}

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(
    absl::string_view address_text, const ServerAccess& access,
    const std::vector<grpc::Service*>& services) {
  ASSIGN_OR_RETURN(Address address, Address::Parse(address_text));
  RETURN_IF_ERROR(access.Check(address));
  QuietGrpcLog();
  static std::once_flag once;
  std::call_once(once, [] {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  });
  const auto credentials = std::make_shared<Credentials>(access);
  RETURN_IF_ERROR(credentials->ReadFiles());

  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(address.ToString(), credentials, &port);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // By default a second server would share the port and take half of the connections.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveIntervalMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveTimeoutMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
  for (grpc::Service* const service : services) builder.RegisterService(service);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) return ListenError(address);
  address.port = port;
  return std::unique_ptr<RpcServer>(new RpcServer(std::move(server), std::move(address)));
}

RpcServer::RpcServer(std::unique_ptr<grpc::Server> server, Address address)
    : server_(std::move(server)), address_(std::move(address)) {}

RpcServer::~RpcServer() {
  server_->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(1));
}

}  // namespace cohort
