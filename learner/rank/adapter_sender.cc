#include "learner/rank/adapter_sender.h"

#include <atomic>
#include <set>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"

namespace cohort {

struct AdapterSender::Link {
  explicit Link(std::unique_ptr<AdapterLink> given) : transport(std::move(given)) {}

  void Transfer(const at::Tensor& adapter, absl::Duration timeout) {
    const absl::MutexLock lock(&in_use);
    const absl::Status status = Catching([&] {
      UseDevice(adapter.device());
      return transport->Transfer(adapter, timeout);
    });
    if (!status.ok() && !closed) LogWarning("sending an adapter failed: ", status.message());
  }

  std::unique_ptr<AdapterLink> transport;
  absl::Mutex in_use;  // The worker may answer just before the last transfer returns here.
  std::atomic<bool> closed = false;
};

absl::Status AdapterSender::Open(uint64_t job, const v1::OpenLinks& request,
                                 v1::RankResult& result) {
  for (const auto& [worker, transport] : request.transports()) {
    ASSIGN_OR_RETURN(LinkOffer offer, OfferLink(transport, host_));
    links_[job][worker] = std::make_shared<Link>(std::move(offer.link));
    (*result.mutable_tickets())[worker] = std::move(offer.ticket);
  }
  return absl::OkStatus();
}

AdapterSender::~AdapterSender() {
  while (!links_.empty()) EndJob(links_.begin()->first);
}

void AdapterSender::Close(std::shared_ptr<Link> link) {
  link->closed = true;
  link->transport->Cancel();
  if (link->transport->UsesNccl()) nccl_.Run([link = std::move(link)] { link->transport.reset(); });
}

void AdapterSender::Send(uint64_t job, const v1::SendAdapter& request, const at::Tensor& adapter) {
  auto& links = links_[job];
  const std::set<uint64_t> live(request.live_workers().begin(), request.live_workers().end());
  for (auto& [worker, link] : links) {
    if (!live.contains(worker)) Close(std::move(link));
  }
  std::erase_if(links, [](const auto& entry) { return entry.second == nullptr; });

  const absl::Duration timeout = absl::Seconds(request.timeout_seconds());
  for (const uint64_t worker : request.workers()) {
    const std::shared_ptr<Link>& link = links.at(worker);
    const auto transfer = [link, adapter, timeout] { link->Transfer(adapter, timeout); };
    if (link->transport->UsesNccl()) {
      nccl_.Run(transfer);
    } else {
      std::thread(transfer).detach();
    }
  }
}

void AdapterSender::EndJob(uint64_t job) {
  for (auto& [worker, link] : links_[job]) Close(std::move(link));
  links_.erase(job);
  AwaitNccl();
}

void AdapterSender::AwaitNccl() {
  nccl_.Run([] {}).wait();
}

}  // namespace cohort
