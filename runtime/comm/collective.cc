#include "runtime/comm/collective.h"

#include <cstdlib>
#include <map>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "absl/strings/str_split.h"
#include "absl/synchronization/mutex.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"
#include "runtime/comm/guarded_store.h"

namespace cohort {

struct Rendezvous::Store {
  c10::intrusive_ptr<c10d::Store> store;
};

struct Collective::Group {
  c10::intrusive_ptr<c10d::Backend> backend;
};

namespace {

// All of a process's groups share a device, since each has a thread that wakes 100 times a second.
std::shared_ptr<gloo::transport::Device> GlooDevice(const std::string& host) {
  static absl::Mutex mutex(absl::kConstInit);
  static auto* const devices = new std::map<std::string, std::shared_ptr<gloo::transport::Device>>;
  absl::MutexLock lock(&mutex);
  auto& device = (*devices)[host];
  if (device != nullptr) return device;
  // LibTorch's flight recorder notes each group without a lock, which crashes when two begin at
  // once.
  ::setenv("TORCH_FR_BUFFER_SIZE", "0", /*overwrite=*/0);
  const std::string interface = EnvironmentVariable({"GLOO_SOCKET_IFNAME"});
  device = interface.empty() ? c10d::ProcessGroupGloo::createDeviceForHostname(host)
                             : c10d::ProcessGroupGloo::createDeviceForInterface(interface);
  return device;
}

}  // namespace

absl::StatusOr<Rendezvous> Rendezvous::Serve(const std::string& host, absl::Duration timeout,
                                             const std::string& token) {
  Address own = {IsLoopbackHost(host) ? host : "::"};
  ASSIGN_OR_RETURN(const auto store, ServeGuardedStore(own, token, timeout));
  return Rendezvous(std::make_shared<Store>(store), Address{host, own.port}.ToString(), token);
}

absl::StatusOr<Rendezvous> Rendezvous::Join(const std::string& ticket, absl::Duration timeout) {
  const std::pair<std::string, std::string> words = absl::StrSplit(ticket, ' ');
  ASSIGN_OR_RETURN(const auto store, JoinGuardedStore(words.first, words.second, timeout));
  return Rendezvous(std::make_shared<Store>(store), words.first, words.second);
}

Rendezvous Rendezvous::Within(const std::string& name) const {
  return {std::make_shared<Store>(c10::make_intrusive<c10d::PrefixStore>(name, store_->store)),
          address_, token_};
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
      gloo->devices.push_back(GlooDevice(options.host));
      gloo->threads = 1;
      group->backend =
          c10::make_intrusive<c10d::ProcessGroupGloo>(store, options.rank, options.size, gloo);
    }
    return std::unique_ptr<Collective>(new Collective(std::move(group)));
  });
}

void ConfigureNccl() {
  // NCCL would register the buffers of a captured call, and takes each for one piece of physical
  // memory. In the allocator's expandable segments it may be several.
  ::setenv("NCCL_GRAPH_REGISTER", "0", /*overwrite=*/0);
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
    // NCCL then runs on the caller's stream, where a CUDA graph can capture it, and gives no work.
    c10d::AllreduceOptions options;
    options.asyncOp = false;
    if (const auto work = group_->backend->allreduce(tensors, options)) work->wait();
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
