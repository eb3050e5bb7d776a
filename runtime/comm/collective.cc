#include "runtime/comm/collective.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "runtime/base/status.h"

namespace cohort {

struct Rendezvous::Store {
  c10::intrusive_ptr<c10d::Store> store;
};

struct Collective::Group {
  c10::intrusive_ptr<c10d::Backend> backend;
};

namespace {

// c10d would listen on every interface, so a loopback store is handed a socket that is bound.
absl::Status BindIfLoopback(const std::string& host, c10d::TCPStoreOptions& options) {
  sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(options.port)};
  if (!host.starts_with("127.") || ::inet_pton(AF_INET, host.c_str(), &address.sin_addr) != 1) {
    return absl::OkStatus();
  }
  const int fd = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  ::setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  socklen_t size = sizeof(address);
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  if (::bind(fd, generic, size) != 0 || ::getsockname(fd, generic, &size) != 0) {
    absl::Status error =
        Fault("cannot listen on ", host, ":", options.port, ": ", std::strerror(errno));
    ::close(fd);
    return error;
  }
  options.port = ntohs(address.sin_port);
  options.masterListenFd = fd;
  return absl::OkStatus();
}

c10d::TCPStoreOptions StoreOptions(int port, bool serve, absl::Duration timeout) {
  return {.port = static_cast<uint16_t>(port),
          .isServer = serve,
          .waitWorkers = false,
          .timeout = absl::ToChronoMilliseconds(timeout)};
}

}  // namespace

absl::StatusOr<Rendezvous> Rendezvous::Serve(const std::string& host, int port,
                                             absl::Duration timeout) {
  c10d::TCPStoreOptions options = StoreOptions(port, /*serve=*/true, timeout);
  RETURN_IF_ERROR(BindIfLoopback(host, options));
  return Catching([&]() -> absl::StatusOr<Rendezvous> {
    // The server is its own client. The name that others use for it may not resolve here yet.
    const auto store =
        c10::make_intrusive<c10d::TCPStore>(options.masterListenFd ? host : "127.0.0.1", options);
    return Rendezvous(
        std::make_shared<Store>(c10::make_intrusive<c10d::PrefixStore>("cohort", store)),
        store->getPort());
  });
}

absl::StatusOr<Rendezvous> Rendezvous::Join(const std::string& host, int port,
                                            absl::Duration timeout, const std::string& prefix) {
  return Catching([&]() -> absl::StatusOr<Rendezvous> {
    const auto store =
        c10::make_intrusive<c10d::TCPStore>(host, StoreOptions(port, /*serve=*/false, timeout));
    return Rendezvous(
        std::make_shared<Store>(c10::make_intrusive<c10d::PrefixStore>("cohort" + prefix, store)),
        port);
  });
}

absl::Status Rendezvous::Set(const std::string& key, const std::string& value) const {
  return Catching([&] {
    store_->store->set(key, value);
    return absl::OkStatus();
  });
}

absl::StatusOr<std::string> Rendezvous::Get(const std::string& key) const {
  return Catching([&]() -> absl::StatusOr<std::string> { return store_->store->get_to_str(key); });
}

absl::StatusOr<std::unique_ptr<Collective>> Collective::Create(const Rendezvous& rendezvous,
                                                               const Options& options) {
  return Catching([&]() -> absl::StatusOr<std::unique_ptr<Collective>> {
    const auto store = c10::make_intrusive<c10d::PrefixStore>("group", rendezvous.store_->store);
    const auto timeout = absl::ToChronoMilliseconds(options.timeout);
    auto group = std::make_unique<Group>();
    if (options.device.is_cuda()) {
      const auto nccl = c10d::ProcessGroupNCCL::Options::create();
      nccl->timeout = timeout;
      group->backend =
          c10::make_intrusive<c10d::ProcessGroupNCCL>(store, options.rank, options.size, nccl);
    } else {
      const auto gloo = c10d::ProcessGroupGloo::Options::create(timeout);
      const char* const interface = std::getenv("GLOO_SOCKET_IFNAME");
      gloo->devices.push_back(interface != nullptr
                                  ? c10d::ProcessGroupGloo::createDeviceForInterface(interface)
                                  : c10d::ProcessGroupGloo::createDeviceForHostname(options.host));
      gloo->threads = 1;
      group->backend =
          c10::make_intrusive<c10d::ProcessGroupGloo>(store, options.rank, options.size, gloo);
    }
    return std::unique_ptr<Collective>(new Collective(std::move(group)));
  });
}

Collective::Collective(std::unique_ptr<Group> group) : group_(std::move(group)) {}

Collective::~Collective() {
  // An orderly NCCL shutdown waits for peers that may be gone.
  if (auto* const nccl = dynamic_cast<c10d::ProcessGroupNCCL*>(group_->backend.get()))
    nccl->abort();
}

absl::Status Collective::Sum(const at::Tensor& tensor) {
  return Catching([&] {
    std::vector tensors = {tensor};
    group_->backend->allreduce(tensors)->wait();
    return absl::OkStatus();
  });
}

absl::Status Collective::BroadcastFromFirst(const at::Tensor& tensor) {
  return Catching([&] {
    std::vector tensors = {tensor};
    group_->backend->broadcast(tensors)->wait();
    return absl::OkStatus();
  });
}

}  // namespace cohort
