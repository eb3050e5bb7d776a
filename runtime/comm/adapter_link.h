#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace cohort {

// Carries flat adapters from one learner rank to one worker. Each worker has a communicator of its
// own, so a dead worker costs only that. After an error, a link can only be destroyed.
class AdapterLink {
 public:
  virtual ~AdapterLink() = default;

  // The sender's tensor fills the receiver's; both call this at about the same time. The first call
  // also connects. The sender's tensor must be ready, with no device work pending. What arrives
  // must be verified, because an aborted NCCL transfer can look like a finished one.
  virtual absl::Status Transfer(const at::Tensor& flat, absl::Duration timeout) = 0;

  // From any thread: ends a transfer that occupies a GPU. Others are left to their deadline.
  virtual void Cancel() {}

  // Communicators that run at once on one device can deadlock. So such links' transfers and
  // destructors must take turns, with each other and with the all-reduce.
  virtual bool UsesNccl() const { return false; }
};

struct LinkOffer {
  std::unique_ptr<AdapterLink> link;
  std::string ticket;  // For the worker.
};

// `transport` is "nccl" or "tcp". `host` is this process's address, as its peer reaches it.
absl::StatusOr<LinkOffer> OfferLink(const std::string& transport, const std::string& host);
absl::StatusOr<std::unique_ptr<AdapterLink>> AcceptLink(const std::string& ticket);

}  // namespace cohort
