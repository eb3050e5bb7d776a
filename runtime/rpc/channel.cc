#include "runtime/rpc/channel.h"

#include <grpcpp/channel.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>
#include <grpcpp/support/client_interceptor.h>

#include <string>
#include <utility>
#include <vector>

#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/rpc/transport.h"

namespace cohort {
namespace {

namespace experimental = grpc::experimental;

// gRPC's call credentials work only under TLS, and loopback needs the token too.
class TokenSender final : public experimental::ClientInterceptorFactoryInterface {
 public:
  explicit TokenSender(const std::string& token) : header_("Bearer " + token) {}

  experimental::Interceptor* CreateClientInterceptor(experimental::ClientRpcInfo*) override {
    return new Call(header_);
  }

 private:
  struct Call final : experimental::Interceptor {
    explicit Call(std::string header) : header(std::move(header)) {}

    void Intercept(experimental::InterceptorBatchMethods* batch) override {
      if (batch->QueryInterceptionHookPoint(
              experimental::InterceptionHookPoints::PRE_SEND_INITIAL_METADATA)) {
        batch->GetSendInitialMetadata()->emplace("authorization", header);
      }
      batch->Proceed();
    }

    const std::string header;
  };

  const std::string header_;
};

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ClientCredentials(
    const ClientAccess& access) {
  if (!access.tls) return grpc::InsecureChannelCredentials();
  grpc::SslCredentialsOptions options;
  if (!access.tls_ca.empty()) {
    ASSIGN_OR_RETURN(options.pem_root_certs, ReadFile(access.tls_ca));
  }
  if (!access.tls_cert.empty()) {
    ASSIGN_OR_RETURN(options.pem_cert_chain, ReadFile(access.tls_cert));
    ASSIGN_OR_RETURN(options.pem_private_key, ReadFile(access.tls_key));
  }
  return grpc::SslCredentials(options);
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::Channel>> MakeChannel(absl::string_view address_text,
                                                           const ClientAccess& access) {
  ASSIGN_OR_RETURN(const Address address, Address::Parse(address_text));
  RETURN_IF_ERROR(access.Check(address));
  QuietGrpcLog();
  ASSIGN_OR_RETURN(const auto credentials, ClientCredentials(access));

  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // A new channel makes a new connection, and does not inherit another's failure.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // A restarted pod comes back under the same name with another address.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveIntervalMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveTimeoutMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (access.tls) {
    // The certificate must name the host as the user wrote it, which may be `localhost`.
    const std::string written(address_text.substr(0, address_text.rfind(':')));
    arguments.SetSslTargetNameOverride(access.tls_server_name.empty() ? written
                                                                      : access.tls_server_name);
  }

  std::vector<std::unique_ptr<experimental::ClientInterceptorFactoryInterface>> interceptors;
  if (!access.token.empty()) interceptors.push_back(std::make_unique<TokenSender>(access.token));
  return experimental::CreateCustomChannelWithInterceptors(
      "dns:///" + address.ToString(), credentials, arguments, std::move(interceptors));
}

void HelpReconnect(grpc::Channel& channel) {
  if (channel.GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_TRANSIENT_FAILURE) return;
  channel.WaitForConnected(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
}

}  // namespace cohort
