#include "runtime/comm/addresses.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include "absl/cleanup/cleanup.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"
#include "runtime/comm/socket.h"

namespace cohort {

absl::StatusOr<std::string> LocalAddressToward(const std::string& host) {
  ASSIGN_OR_RETURN(const Peers found, LookUp(host, /*port=*/9, SOCK_DGRAM));
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* peer = found.get(); peer != nullptr; peer = peer->ai_next) {
      if (peer->ai_family != family) continue;
      const int fd = ::socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
      const absl::Cleanup close_socket = [fd] { ::close(fd); };
      sockaddr_storage own{};
      socklen_t size = sizeof(own);
      auto* const address = reinterpret_cast<sockaddr*>(&own);
      char name[NI_MAXHOST];
      if (::connect(fd, peer->ai_addr, peer->ai_addrlen) == 0 &&
          ::getsockname(fd, address, &size) == 0 &&
          ::getnameinfo(address, size, name, sizeof(name), nullptr, 0, NI_NUMERICHOST) == 0) {
        return name;
      }
    }
  }
  return Fault("no network interface leads to ", host);
}

absl::StatusOr<std::string> GuessOwnAddress(const RankEnvironment& place,
                                            const std::string& listen_host) {
  if (place.world_size > 1) {
    ASSIGN_OR_RETURN(std::string toward, LocalAddressToward(place.master_address));
    if (!IsLoopbackHost(toward)) return toward;
  }
  if (listen_host != "0.0.0.0" && listen_host != "::") return listen_host;
  ifaddrs* interfaces = nullptr;
  if (::getifaddrs(&interfaces) != 0) return Fault("cannot list the network interfaces");
  const absl::Cleanup free_interfaces = [&] { ::freeifaddrs(interfaces); };
  for (const ifaddrs* next = interfaces; next != nullptr; next = next->ifa_next) {
    char name[NI_MAXHOST];
    if (next->ifa_addr != nullptr && next->ifa_addr->sa_family == AF_INET &&
        (next->ifa_flags & IFF_RUNNING) != 0 &&
        ::getnameinfo(next->ifa_addr, sizeof(sockaddr_in), name, sizeof(name), nullptr, 0,
                      NI_NUMERICHOST) == 0 &&
        !IsLoopbackHost(name)) {
      return name;
    }
  }
  return "127.0.0.1";
}

}  // namespace cohort
