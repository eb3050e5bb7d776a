#include "runtime/comm/rank_environment.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<RankEnvironment> FindRank(const RankFlags& flags,
                                         const std::function<const char*(const char*)>& variable) {
  const auto text = [&](const char* name) {
    const char* const value = variable(name);
    return std::string(value == nullptr ? "" : value);
  };
  const auto read = [&](std::optional<int> flag, const char* name, int& target) {
    if (flag) {
      target = *flag;
    } else if (!text(name).empty() && !absl::SimpleAtoi(text(name), &target)) {
      return InputError(name, " is '", text(name), "', which is not a number");
    }
    return absl::OkStatus();
  };
  // srun sets the step's size. A batch script alone has SLURM_NTASKS, but is one process.
  const bool slurm = text("RANK").empty() && !text("SLURM_STEP_NUM_TASKS").empty();
  RankEnvironment place;
  RETURN_IF_ERROR(read(flags.rank, slurm ? "SLURM_PROCID" : "RANK", place.rank));
  RETURN_IF_ERROR(
      read(flags.world_size, slurm ? "SLURM_STEP_NUM_TASKS" : "WORLD_SIZE", place.world_size));
  RETURN_IF_ERROR(read({}, slurm ? "SLURM_LOCALID" : "LOCAL_RANK", place.local_rank));
  RETURN_IF_ERROR(read(flags.master_port, "MASTER_PORT", place.master_port));
  if (place.rank < 0 || place.rank >= place.world_size) {
    return InputError("the rank is ", place.rank, ", but the world size is ", place.world_size,
                      ". Ranks count from 0.");
  }
  const std::string master =
      flags.master_address.empty() ? text("MASTER_ADDR") : flags.master_address;
  if (!master.empty()) {
    place.master_address = master;
  } else if (slurm && place.world_size > 1 && text("SLURM_STEP_NUM_NODES") != "1") {
    return InputError(
        "ranks on several nodes need rank 0's host: set MASTER_ADDR or --master-addr");
  }
  place.agent_store = !flags.master_port && text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  place.attempt = text("TORCHELASTIC_RESTART_COUNT");
  return place;
}

absl::StatusOr<std::string> LocalAddressToward(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), "9", &hints, &found); error != 0) {
    return Fault("cannot find the host ", host, ": ", ::gai_strerror(error));
  }
  const absl::Cleanup free_found = [&] { ::freeaddrinfo(found); };
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* peer = found; peer != nullptr; peer = peer->ai_next) {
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
  const auto is_loopback = [](const std::string& host) {
    return host.starts_with("127.") || host == "::1";
  };
  if (place.world_size > 1) {
    ASSIGN_OR_RETURN(std::string toward, LocalAddressToward(place.master_address));
    if (!is_loopback(toward)) return toward;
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
        !is_loopback(name)) {
      return name;
    }
  }
  return "127.0.0.1";
}

}  // namespace cohort
