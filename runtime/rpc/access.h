#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "runtime/rpc/user.h"

// Who may connect to what. These rules hold for gRPC and for HTTP.
namespace cohort {

struct Address {
  // Reads HOST:PORT, or [IPV6]:PORT. `localhost` becomes 127.0.0.1, which needs no name server.
  static absl::StatusOr<Address> Parse(absl::string_view text);

  // Looks no name up, so that a name server cannot turn the access rules off.
  bool IsLoopback() const;
  std::string ToString() const;

  std::string host;  // Without brackets.
  int port = 0;      // For a server, 0 picks a free port.
};

struct ServerAccess {
  // Fails unless it is safe to listen on `address` with these settings and the TLS files are
  // usable.
  absl::Status Check(const Address& address) const;

  // Who sent a request with this Authorization header and a certificate of this name, if they are
  // let in. Its time does not depend on how near a token is.
  std::optional<User> Identify(absl::string_view authorization,
                               absl::string_view certificate) const;

  bool tls() const { return !tls_cert.empty(); }

  std::filesystem::path tls_cert;  // All three are PEM files.
  std::filesystem::path tls_key;
  std::filesystem::path tls_client_ca;  // If set, a client needs a certificate that it signed.
  std::string token;                    // If set, a client needs it, even on loopback.
  bool insecure = false;                // Allows any address without TLS or authentication.
  // The token is the user's own, which they did not ask for. It guards only what may show rows.
  bool default_token = false;
  // If set, the named users as they are now. Nobody is then let in without being known.
  std::function<std::shared_ptr<const std::vector<User>>()> users;
};

struct ClientAccess {
  // Fails if the token would cross a network unencrypted, or a TLS file is not usable.
  absl::Status Check(const Address& address) const;

  bool tls = false;
  std::filesystem::path tls_ca;  // Empty trusts the system's authorities.
  std::filesystem::path tls_cert;
  std::filesystem::path tls_key;
  std::string tls_server_name;  // The name in the server's certificate, if it is not the host's.
  std::string token;
  bool insecure = false;  // Allows the token to be sent without TLS.
};

inline constexpr const char* kTokenVariable = "COHORT_TOKEN";

// The token in `file`, or without a file the one in $COHORT_TOKEN. Empty if there is neither.
absl::StatusOr<std::string> ReadToken(const std::filesystem::path& file);

// Where a user's processes on one machine find the token that they use when they are given none.
std::filesystem::path DefaultTokenFile();
// Makes the file if it is missing. Refuses one that another user owns or can read.
absl::StatusOr<std::string> DefaultToken();

}  // namespace cohort
