#include "rewards/remote/connect.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "runtime/base/strings.h"
#include "runtime/rpc/certificate.h"

namespace cohort {

std::shared_ptr<grpc::Channel> Connect(const std::string& address, const v1::RewardSpec& spec) {
  grpc::ChannelArguments arguments;
  // For a name with several addresses, such as a headless Kubernetes service.
  arguments.SetLoadBalancingPolicyName("round_robin");
  // By default a server that has come back can go unnoticed for two minutes.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A cluster's http_proxy is for downloads, and cannot reach the job's own servers.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetMaxReceiveMessageSize(64 << 20);  // A tool's result may hold images.
  if (spec.has_tls_certificate()) arguments.SetSslTargetNameOverride(kOwnServerName);
  // The scheme keeps a host named "unix" from meaning a socket file.
  return grpc::CreateCustomChannel(
      "dns:///" + address,
      spec.tls() ? grpc::SslCredentials({.pem_root_certs = spec.tls_certificate()})
                 : grpc::InsecureChannelCredentials(),
      arguments);
}

std::string Quote(absl::string_view address, absl::string_view error) {
  constexpr size_t kMaxErrorBytes = 500;
  std::string line = ToValidUtf8(error.substr(0, kMaxErrorBytes));
  std::ranges::replace_if(line, absl::ascii_iscntrl, ' ');
  return absl::StrCat(address.substr(0, address.find('?')), ": ", line);
}

}  // namespace cohort
