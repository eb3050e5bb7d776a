#include "services/monitor/http_client_socket.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <filesystem>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace cohort {
namespace {

// The host and the port of one end, or nothing for what is no connection.
std::pair<std::string, std::string> EndOf(int descriptor, decltype(&::getpeername) ask) {
  sockaddr_storage storage = {};
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  std::array<char, NI_MAXHOST> host = {};
  std::array<char, NI_MAXSERV> port = {};
  if (ask(descriptor, address, &size) != 0 ||
      ::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {};
  }
  return {host.data(), port.data()};
}

}  // namespace

HttpClientSocket HttpClientSocket::Find(int local_port, const std::string& remote_host,
                                        int remote_port) {
  HttpClientSocket found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end; entry != end;
       entry.increment(error)) {
    int descriptor = -1;
    if (absl::SimpleAtoi(entry->path().filename().string(), &descriptor) &&
        EndOf(descriptor, ::getpeername) == std::pair(remote_host, absl::StrCat(remote_port)) &&
        EndOf(descriptor, ::getsockname).second == absl::StrCat(local_port)) {
      found.descriptor_ = descriptor;
      break;
    }
  }
  return found;
}

bool HttpClientSocket::HasLeft() const {
  pollfd waiter = {.fd = descriptor_, .events = POLLRDHUP};
  return ::poll(&waiter, 1, /*timeout=*/0) > 0;
}

void HttpClientSocket::Drain() const {
  constexpr int kSilenceMilliseconds = 500;
  std::vector<char> bytes(1 << 18);
  pollfd waiter = {.fd = descriptor_, .events = POLLIN};
  for (const absl::Time deadline = absl::Now() + absl::Seconds(5); absl::Now() < deadline;) {
    if (descriptor_ < 0 || ::poll(&waiter, 1, kSilenceMilliseconds) <= 0 ||
        ::recv(descriptor_, bytes.data(), bytes.size(), MSG_DONTWAIT) <= 0) {
      return;
    }
  }
}

}  // namespace cohort
