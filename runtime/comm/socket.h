#pragma once

#include <netdb.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace cohort {

using Peers = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// `type` is SOCK_STREAM or SOCK_DGRAM.
absl::StatusOr<Peers> LookUp(const std::string& host, int port, int type);

// A TCP socket on which every wait has a deadline. One that listens admits only those who have its
// ticket.
class Socket {
 public:
  // Listens on `host` alone if it is a loopback address, and else on every interface. Port 0 picks
  // a free one.
  static absl::StatusOr<Socket> Listen(const std::string& host, int port);
  // Tries each of the listener's addresses once. `timeout` also bounds each later wait.
  static absl::StatusOr<Socket> Connect(const std::string& ticket, absl::Duration timeout);
  // Waits until something listens there, also for a name that does not resolve yet.
  static absl::Status AwaitListener(const std::string& host, int port, absl::Duration timeout);

  Socket(Socket&& other) noexcept
      : fd_(other.Release()), host_(std::move(other.host_)), secret_(std::move(other.secret_)) {}
  ~Socket();

  // `timeout` bounds each wait of the result.
  absl::StatusOr<Socket> Accept(absl::Time deadline, absl::Duration timeout,
                                const std::function<bool()>& cancelled = {}) const;
  absl::Status Send(absl::string_view bytes) const;
  // Fills all of `buffer` or fails.
  absl::Status Receive(std::span<char> buffer) const;

  // Whether Receive would now not wait.
  bool AwaitInput(absl::Duration timeout) const;

  int port() const;
  // Holds a secret.
  std::string ticket() const;
  // Gives the descriptor away.
  int Release() { return std::exchange(fd_, -1); }

 private:
  explicit Socket(int fd) : fd_(fd) {}
  static absl::StatusOr<Socket> Reach(const std::string& host, int port, absl::Duration timeout);
  void SetTimeout(absl::Duration timeout) const;

  int fd_;
  std::string host_, secret_;  // Of one that listens.
};

}  // namespace cohort
