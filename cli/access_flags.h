#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "cli/command.h"
#include "runtime/rpc/access.h"

namespace cohort {

// The flags for TLS and the token. A command that both listens and connects adds both sets, and
// uses one certificate and one token for the two.
class AccessFlags {
 public:
  void AddServerFlags(Command& command);
  void AddClientFlags(Command& command);

  // These read the token from its file or from the environment. Where they are given none and the
  // address is on loopback, they use the user's default token. An empty address has no server.
  absl::StatusOr<ServerAccess> Server(const std::string& address) const;
  absl::StatusOr<ClientAccess> Client(const std::string& address) const;
  // What a learner's ranks know each other by: the token, or without --insecure the default one.
  absl::StatusOr<std::string> RankSecret() const;

  // The files that hold this process's secrets.
  std::vector<std::filesystem::path> secrets() const {
    return {token_file_, given_.tls_key, DefaultTokenFile()};
  }

 private:
  void AddSharedFlags(Command& command);

  bool has_shared_flags_ = false;
  std::filesystem::path token_file_;
  std::filesystem::path client_ca_;
  ClientAccess given_;
};

}  // namespace cohort
