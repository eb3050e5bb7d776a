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
  void Close() {
    closed = true;
    transport->Cancel();
  }

  std::unique_ptr<AdapterLink> transport;
  absl::Mutex in_use;  // The worker may answer just before the last transfer returns here.
  std::atomic<bool> closed = false;
};

absl::Status AdapterSender::Open(const v1::OpenLinks& request, v1::RankResult& result) {
  for (const auto& [worker, transport] : request.transports()) {
    ASSIGN_OR_RETURN(LinkOffer offer, OfferLink(transport, host_));
    links_[worker] = std::make_shared<Link>();
    links_[worker]->transport = std::move(offer.link);
    (*result.mutable_tickets())[worker] = std::move(offer.ticket);
  }
  return absl::OkStatus();
}

void AdapterSender::Send(const v1::SendAdapter& request, const at::Tensor& adapter) {
  const std::set<uint64_t> live(request.live_workers().begin(), request.live_workers().end());
  for (const auto& [worker, link] : links_) {
    if (!live.contains(worker)) link->Close();
  }
  std::erase_if(links_, [](const auto& entry) { return entry.second->closed.load(); });

  const absl::Duration timeout = absl::Seconds(request.timeout_seconds());
  for (const uint64_t worker : request.workers()) {
    std::thread([link = links_.at(worker), adapter, timeout] {
      const absl::MutexLock lock(&link->in_use);
      const absl::Status status = Catching([&] {
        UseDevice(adapter.device());
        return link->transport->Transfer(adapter, timeout);
      });
      if (!status.ok() && !link->closed)
        LogWarning("sending an adapter failed: ", status.message());
    }).detach();
  }
}

void AdapterSender::CloseAll() {
  for (const auto& [worker, link] : links_) link->Close();
  links_.clear();
}

}  // namespace cohort
