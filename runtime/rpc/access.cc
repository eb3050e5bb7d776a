#include "runtime/rpc/access.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/sha.h>
#include <openssl/ssl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "runtime/base/files.h"
#include "runtime/base/hash.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr int kMaxTokenBytes = 4096;

// gRPC gives no reason when it cannot use a TLS file, so OpenSSL is asked first.
absl::Status CheckTlsFiles(const fs::path& cert, const fs::path& key, const fs::path& authority) {
  if (cert.empty() != key.empty()) return InputError("--tls-cert and --tls-key go together");
  if (cert.empty() && authority.empty()) return absl::OkStatus();
  for (const fs::path& file : {cert, key, authority}) {
    if (!file.empty()) RETURN_IF_ERROR(ReadFile(file).status());
  }
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> owner(SSL_CTX_new(TLS_method()),
                                                                SSL_CTX_free);
  SSL_CTX* const context = owner.get();
  if (context == nullptr) return Fault("OpenSSL cannot start");
  const absl::Cleanup clear_errors = ERR_clear_error;
  // The default would ask for a password on the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return 0; });
  if (!authority.empty() && SSL_CTX_load_verify_file(context, authority.c_str()) != 1) {
    return InputError(authority.string(), " holds no PEM certificate");
  }
  if (cert.empty()) return absl::OkStatus();
  if (SSL_CTX_use_certificate_chain_file(context, cert.c_str()) != 1) {
    return InputError(cert.string(), " holds no usable PEM certificate");
  }
  if (SSL_CTX_use_PrivateKey_file(context, key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context) != 1) {
    return InputError(key.string(), " is not the unencrypted PEM key of ", cert.string());
  }
  return absl::OkStatus();
}

std::array<unsigned char, SHA256_DIGEST_LENGTH> Digest(absl::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest;
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return digest;
}

}  // namespace

absl::StatusOr<Address> Address::Parse(absl::string_view text) {
  const size_t colon = text.rfind(':');
  absl::string_view host = text.substr(0, colon);
  const absl::string_view port = colon == absl::string_view::npos ? "" : text.substr(colon + 1);
  const bool bracketed = host.size() > 2 && host.front() == '[' && host.back() == ']';
  if (bracketed) host = host.substr(1, host.size() - 2);
  const auto fits_host = [&](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(bracketed ? ":.%" : ".-_", c);
  };
  Address address;
  if (host.empty() || !std::ranges::all_of(host, fits_host) ||
      !std::ranges::all_of(port, absl::ascii_isdigit) || !absl::SimpleAtoi(port, &address.port) ||
      address.port > 65535) {
    return InputError("\"", text, "\" is not an address. Write HOST:PORT, as in 127.0.0.1:7000.");
  }
  address.host = absl::EqualsIgnoreCase(host, "localhost") ? "127.0.0.1" : std::string(host);
  return address;
}

bool Address::IsLoopback() const { return IsLoopbackHost(host); }

std::string Address::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

absl::Status ServerAccess::Check(const Address& address) const {
  RETURN_IF_ERROR(CheckTlsFiles(tls_cert, tls_key, tls_client_ca));
  if (!tls() && !tls_client_ca.empty()) {
    return InputError("--tls-client-ca needs --tls-cert and --tls-key");
  }
  const bool authenticates = !token.empty() || !tls_client_ca.empty() || users;
  if (address.IsLoopback() || insecure || (tls() && authenticates)) return absl::OkStatus();
  return InputError(
      "other machines can reach ", address.ToString(),
      ", so it needs TLS (--tls-cert and --tls-key) with a token (--token-file) or "
      "client certificates (--tls-client-ca). On a trusted network, pass --insecure.");
}

std::optional<User> ServerAccess::Identify(absl::string_view authorization,
                                           absl::string_view certificate) const {
  if (token.empty() && !users) return User();
  constexpr absl::string_view kScheme = "Bearer ";
  const bool is_bearer = absl::StartsWithIgnoreCase(authorization, kScheme);
  // Comparing digests also hides the token's length.
  const auto given = Digest(is_bearer ? authorization.substr(kScheme.size()) : "");
  const auto is_given = [&](const std::string& known) {
    return !known.empty() && CRYPTO_memcmp(given.data(), Digest(known).data(), given.size()) == 0;
  };
  if (is_given(token)) return User();
  if (!users) return std::nullopt;
  const std::shared_ptr<const std::vector<User>> named = users();
  auto found = std::ranges::find_if(*named, is_given, &User::token);
  if (found == named->end() && !certificate.empty())
    found = std::ranges::find(*named, certificate, &User::certificate);
  return found == named->end() ? std::nullopt : std::optional(*found);
}

absl::Status ClientAccess::Check(const Address& address) const {
  if (tls) return CheckTlsFiles(tls_cert, tls_key, tls_ca);
  if (token.empty() || address.IsLoopback() || insecure) return absl::OkStatus();
  return InputError("the token would go to ", address.ToString(),
                    " unencrypted. Pass --tls or --tls-ca, or on a trusted network --insecure.");
}

absl::StatusOr<std::string> ReadToken(const fs::path& file) {
  std::string token;
  if (!file.empty()) {
    ASSIGN_OR_RETURN(token, ReadFile(file, kMaxTokenBytes));
  } else if (const char* const value = std::getenv(kTokenVariable)) {
    token = value;
  }
  token = std::string(absl::StripAsciiWhitespace(absl::StripPrefix(token, "\xEF\xBB\xBF")));
  if (token.empty() && !file.empty()) return InputError(file.string(), " holds no token");
  if (token.size() > kMaxTokenBytes || !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return InputError("the token in ", file.empty() ? kTokenVariable : file.string(),
                      " must be one word of ASCII. Make one with `openssl rand -hex 32`.");
  }
  return token;
}

fs::path DefaultTokenFile() {
  const passwd* const user = ::getpwuid(::geteuid());  // NOLINT(concurrency-mt-unsafe)
  const fs::path home = EnvironmentVariable({"HOME"}, user != nullptr ? user->pw_dir : "");
  return fs::path(EnvironmentVariable({"XDG_CONFIG_HOME"}, home / ".config")) / "cohort" / "token";
}

absl::StatusOr<std::string> DefaultToken() {
  const fs::path path = DefaultTokenFile();
  if (!IsTaken(path)) {
    RETURN_IF_ERROR(CreateFolders(path.parent_path()));
    ASSIGN_OR_RETURN(const TemporaryFolder hidden, TemporaryFolder::Create(path.parent_path()));
    const fs::path draft = hidden.path() / "token";
    RETURN_IF_ERROR(WriteFileAtomically(draft, RandomHex(32) + "\n"));
    // Of processes that start together, the first to link wins.
    if (::chmod(draft.c_str(), 0600) != 0 ||
        (::link(draft.c_str(), path.c_str()) != 0 && errno != EEXIST)) {
      return FileError("create", path, errno);
    }
  }
  struct stat info{};
  if (::stat(path.c_str(), &info) == 0 &&
      (info.st_uid != ::geteuid() || (info.st_mode & 077) != 0)) {
    return InputError("other users can read or change ", path.string(),
                      ". Delete it, and a new token is made.");
  }
  return ReadToken(path);
}

}  // namespace cohort
