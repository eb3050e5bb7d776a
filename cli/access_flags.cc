#include "cli/access_flags.h"

#include <utility>

#include "runtime/base/status.h"

namespace cohort {
namespace {

bool OnLoopback(const std::string& text) {
  const absl::StatusOr<Address> address = Address::Parse(text);
  return address.ok() && address->IsLoopback();
}

}  // namespace

void AccessFlags::AddSharedFlags(Command& command) {
  if (std::exchange(has_shared_flags_, true)) return;
  command.Add("--token-file", &token_file_, "A file with the bearer token, or set COHORT_TOKEN");
  command.Add("--tls-cert", &given_.tls_cert, "This process's certificate chain, as PEM");
  command.Add("--tls-key", &given_.tls_key, "The key of --tls-cert, as PEM");
  command.Add("--insecure", &given_.insecure, "Allow the network without TLS or authentication");
}

void AccessFlags::AddServerFlags(Command& command) {
  AddSharedFlags(command);
  command.Add("--tls-client-ca", &client_ca_, "Admit only clients that this authority signed");
}

void AccessFlags::AddClientFlags(Command& command) {
  AddSharedFlags(command);
  command.Add("--tls", &given_.tls, "Connect with TLS. The other --tls flags imply it");
  command.Add("--tls-ca", &given_.tls_ca, "The authority that signed the learner's certificate",
              {.environment = "COHORT_TLS_CA"});
  command.Add("--tls-server-name", &given_.tls_server_name,
              "The name in the learner's certificate, if it is not the host's",
              {.value_name = "NAME"});
}

absl::StatusOr<ServerAccess> AccessFlags::Server(const std::string& address) const {
  ASSIGN_OR_RETURN(std::string token, ReadToken(token_file_));
  const bool by_default =
      token.empty() && client_ca_.empty() && !given_.insecure && OnLoopback(address);
  if (by_default) {
    const absl::StatusOr<std::string> made = DefaultToken();
    RETURN_IF_ERROR(WithContext(made.status(), "without --token-file or COHORT_TOKEN"));
    token = *made;
  }
  return ServerAccess{.tls_cert = given_.tls_cert,
                      .tls_key = given_.tls_key,
                      .tls_client_ca = client_ca_,
                      .token = std::move(token),
                      .insecure = given_.insecure,
                      .default_token = by_default};
}

absl::StatusOr<std::string> AccessFlags::RankSecret() const {
  ASSIGN_OR_RETURN(std::string token, ReadToken(token_file_));
  if (!token.empty() || given_.insecure) return token;
  return DefaultToken();
}

absl::StatusOr<ClientAccess> AccessFlags::Client(const std::string& address) const {
  ClientAccess access = given_;
  ASSIGN_OR_RETURN(access.token, ReadToken(token_file_));
  // It makes the token too, since a worker may start before its learner. The learner reports a
  // failure.
  if (access.token.empty() && OnLoopback(address)) access.token = DefaultToken().value_or("");
  access.tls = access.tls || !access.tls_ca.empty() || !access.tls_cert.empty() ||
               !access.tls_key.empty() || !access.tls_server_name.empty();
  return access;
}

}  // namespace cohort
