#include "runtime/comm/gathering.h"

#include <openssl/evp.h>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "runtime/base/hash.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "runtime/base/version.h"
#include "runtime/comm/socket.h"

namespace cohort {
namespace {

// A notice is four words: this with the release, the address, a salt and a proof. A rank of 0.2.0
// or earlier takes the first for an address, and so quotes it in its error.
constexpr absl::string_view kNoticeStart = "rank-0-runs-Cohort-";

// Slow on purpose, since anyone may read the proof and try to guess the secret from it.
std::string DeriveKey(const std::string& secret, const std::string& salt) {
  constexpr int kRounds = 20'000;
  std::string key(16, '\0');
  COHORT_CHECK(PKCS5_PBKDF2_HMAC(secret.data(), secret.size(),
                                 reinterpret_cast<const unsigned char*>(salt.data()), salt.size(),
                                 kRounds, EVP_sha256(), key.size(),
                                 reinterpret_cast<unsigned char*>(key.data())) == 1);
  return absl::BytesToHexString(key);
}

std::string MeetingToken(const std::string& secret, const std::string& salt) {
  return DeriveKey(secret, "token " + salt);
}

// That the address comes from someone who has the secret.
std::string MeetingProof(const std::string& secret, const std::string& address,
                         const std::string& salt) {
  return DeriveKey(secret, absl::StrCat("proof ", address, " ", salt));
}

absl::StatusOr<std::shared_ptr<c10d::TCPStore>> OpenMasterPort(const RankEnvironment& place,
                                                               absl::Duration timeout) {
  std::string host = place.master_address;
  c10d::TCPStoreOptions options = {.port = static_cast<uint16_t>(place.master_port),
                                   .isServer = place.rank == 0 && !place.agent_store,
                                   .waitWorkers = false,
                                   .timeout = absl::ToChronoMilliseconds(timeout)};
  if (!options.isServer) {
    // c10d would wait for up to twice the timeout, and print a backtrace after each.
    RETURN_IF_ERROR(Socket::AwaitListener(host, place.master_port, timeout));
  } else if (IsLoopbackHost(host)) {
    // c10d would listen on every interface, so it is handed its socket.
    ASSIGN_OR_RETURN(Socket listener, Socket::Listen(host, place.master_port));
    options.port = listener.port();
    options.masterListenFd = listener.Release();
  } else {
    host = "127.0.0.1";  // The server is its own client, and its name may not resolve here yet.
  }
  return std::make_shared<c10d::TCPStore>(host, options);
}

absl::StatusOr<Rendezvous> FollowNotice(const std::string& notice, int rank,
                                        const std::string& secret, absl::Duration timeout) {
  const std::vector<std::string> words = absl::StrSplit(notice, ' ');
  absl::string_view release = words[0];
  if (!absl::ConsumePrefix(&release, kNoticeStart)) release = kUnnamedReleases;
  if (release != AbslView(Version()) || words.size() != 4) {
    return InputError("rank ", rank, " runs Cohort ", AbslView(Version()), " and rank 0 runs ",
                      release, ". Run one release on all ranks.");
  }
  if (MeetingProof(secret, words[1], words[2]) != words[3]) {
    return absl::UnauthenticatedError(absl::StrCat(
        "rank ", rank, " has another token than rank 0. Give all ranks the same COHORT_TOKEN."));
  }
  return Rendezvous::Join(words[1] + " " + MeetingToken(secret, words[2]), timeout);
}

}  // namespace

absl::StatusOr<Gathering> Gathering::Attend(const RankEnvironment& place, const std::string& host,
                                            const std::string& secret, absl::Duration timeout) {
  absl::StatusOr<Gathering> gathering = Catching([&]() -> absl::StatusOr<Gathering> {
    ASSIGN_OR_RETURN(const auto board, OpenMasterPort(place, timeout));
    const std::string key = "cohort" + (place.agent_store ? place.attempt : "") + "/leader";
    if (place.rank > 0) {
      ASSIGN_OR_RETURN(Rendezvous joined,
                       FollowNotice(board->get_to_str(key), place.rank, secret, timeout));
      return Gathering{std::move(joined), place.master_port};
    }
    const std::string salt = RandomHex(16);
    ASSIGN_OR_RETURN(Rendezvous served,
                     Rendezvous::Serve(host, timeout, MeetingToken(secret, salt)));
    static_cast<c10d::Store&>(*board).set(
        key, absl::StrCat(kNoticeStart, AbslView(Version()), " ", served.address(), " ", salt, " ",
                          MeetingProof(secret, served.address(), salt)));
    return Gathering{std::move(served), board->getPort(), board};
  });
  if (gathering.ok()) return gathering;
  return WithContext(gathering.status(),
                     absl::StrCat("meeting at ", place.master_address, ":", place.master_port));
}

}  // namespace cohort
