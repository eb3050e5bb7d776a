#include "runtime/comm/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <sstream>
#include <system_error>

#include "absl/time/clock.h"
#include "runtime/base/hash.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// With a timeout set, a blocking call that runs out of time fails as a non-blocking one would.
std::string LastSocketError() {
  const bool late = errno == EAGAIN || errno == EINPROGRESS;
  return std::generic_category().message(late ? ETIMEDOUT : errno);
}

void SetOption(int fd, int level, int option, int value) {
  ::setsockopt(fd, level, option, &value, sizeof(value));
}

}  // namespace

absl::StatusOr<Peers> LookUp(const std::string& host, int port, int type) {
  const addrinfo hints{.ai_socktype = type};
  addrinfo* found = nullptr;
  const int error = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (error != 0) return Fault("cannot find the host ", host, ": ", ::gai_strerror(error));
  return Peers(found, ::freeaddrinfo);
}

absl::StatusOr<Socket> Socket::Listen(const std::string& host, int port) {
  std::string error;
  // The first wildcard takes both families, where the machine has IPv6.
  for (const char* wildcard : {"::", "0.0.0.0"}) {
    ASSIGN_OR_RETURN(const Peers own,
                     LookUp(IsLoopbackHost(host) ? host : wildcard, port, SOCK_STREAM));
    Socket socket(::socket(own->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    SetOption(socket.fd_, SOL_SOCKET, SO_REUSEADDR, 1);
    if (own->ai_family == AF_INET6) SetOption(socket.fd_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (::bind(socket.fd_, own->ai_addr, own->ai_addrlen) == 0 &&
        ::listen(socket.fd_, SOMAXCONN) == 0) {
      socket.host_ = host;
      socket.secret_ = RandomHex(16);
      return socket;
    }
    error = LastSocketError();
  }
  return Fault("cannot listen on ", host, ":", port, ": ", error);
}

std::string Socket::ticket() const { return absl::StrCat(host_, " ", port(), " ", secret_); }

absl::StatusOr<Socket> Socket::Reach(const std::string& host, int port, absl::Duration timeout) {
  std::string error;
  ASSIGN_OR_RETURN(const Peers found, LookUp(host, port, SOCK_STREAM));
  for (const addrinfo* peer = found.get(); peer != nullptr; peer = peer->ai_next) {
    Socket socket(::socket(peer->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    socket.SetTimeout(timeout);
    if (::connect(socket.fd_, peer->ai_addr, peer->ai_addrlen) == 0) return socket;
    error = LastSocketError();
  }
  return Fault("cannot reach ", host, " on port ", port, ": ", error);
}

absl::StatusOr<Socket> Socket::Connect(const std::string& ticket, absl::Duration timeout) {
  std::string host, secret;
  int port = 0;
  if (!(std::istringstream(ticket) >> host >> port >> secret))
    return Fault("the peer's ticket is not valid");
  ASSIGN_OR_RETURN(Socket socket, Reach(host, port, timeout));
  RETURN_IF_ERROR(socket.Send(secret));
  return socket;
}

absl::Status Socket::AwaitListener(const std::string& host, int port, absl::Duration timeout) {
  // A short try lets an address that drops packets give way to the host's next one.
  constexpr absl::Duration kTry = absl::Seconds(10), kPause = absl::Milliseconds(250);
  const absl::Time deadline = absl::Now() + timeout;
  while (true) {
    const absl::Status reached = Reach(host, port, std::min(deadline - absl::Now(), kTry)).status();
    if (reached.ok()) return reached;
    if (absl::Now() + kPause >= deadline)
      return Fault("no answer in ", absl::FormatDuration(timeout), ": ", reached.message());
    absl::SleepFor(kPause);
  }
}

Socket::~Socket() {
  if (fd_ >= 0) ::close(fd_);
}

void Socket::SetTimeout(absl::Duration timeout) const {
  const timeval limit = absl::ToTimeval(std::max(timeout, absl::Milliseconds(1)));  // 0 is none.
  ::setsockopt(fd_, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
  ::setsockopt(fd_, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit));
}

absl::StatusOr<Socket> Socket::Accept(absl::Time deadline, absl::Duration timeout,
                                      const std::function<bool()>& cancelled) const {
  constexpr absl::Duration kPoll = absl::Milliseconds(50), kTimeForSecret = absl::Seconds(5);
  SetTimeout(kPoll);
  while (absl::Now() < deadline) {
    if (cancelled && cancelled()) return absl::CancelledError("stopped while waiting for a peer");
    Socket peer(::accept4(fd_, nullptr, nullptr, SOCK_CLOEXEC));
    if (peer.fd_ < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)) continue;
    if (peer.fd_ < 0) return Fault("cannot accept on port ", port(), ": ", LastSocketError());
    peer.SetTimeout(std::min(timeout, kTimeForSecret));
    std::string given(secret_.size(), '\0');
    if (!peer.Receive(given).ok() || given != secret_) continue;
    peer.SetTimeout(timeout);
    return peer;
  }
  return Fault("the wait for a peer on port ", port(), " timed out");
}

absl::Status Socket::Send(absl::string_view bytes) const {
  SetOption(fd_, IPPROTO_TCP, TCP_NODELAY, 1);
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL));
    if (count < 0) return Fault("cannot send to the peer: ", LastSocketError());
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status Socket::Receive(std::span<char> buffer) const {
  while (!buffer.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::recv(fd_, buffer.data(), buffer.size(), 0));
    if (count < 0) return Fault("cannot receive from the peer: ", LastSocketError());
    if (count == 0) return Fault("the peer closed its connection");
    buffer = buffer.subspan(count);
  }
  return absl::OkStatus();
}

bool Socket::AwaitInput(absl::Duration timeout) const {
  pollfd wanted = {.fd = fd_, .events = POLLIN};
  return ::poll(&wanted, 1, static_cast<int>(absl::ToInt64Milliseconds(timeout))) > 0;
}

int Socket::port() const {
  sockaddr_in6 own{};  // Both families keep the port in the same place.
  socklen_t size = sizeof(own);
  ::getsockname(fd_, reinterpret_cast<sockaddr*>(&own), &size);
  return ntohs(own.sin6_port);
}

}  // namespace cohort
