#include "runtime/comm/adapter_link.h"

#include <ATen/ops/empty_like.h>

#include <optional>

#include "absl/time/clock.h"
#include "runtime/base/status.h"
#include "runtime/comm/nccl_link.h"
#include "runtime/comm/socket.h"

namespace cohort {
namespace {

class TcpLink : public AdapterLink {
 public:
  explicit TcpLink(Socket listener) : listener_(std::move(listener)) {}
  explicit TcpLink(std::string ticket) : ticket_(std::move(ticket)) {}

  absl::Status Transfer(const at::Tensor& flat, absl::Duration timeout) override {
    if (!peer_) {
      ASSIGN_OR_RETURN(Socket peer, listener_ ? listener_->Accept(absl::Now() + timeout, timeout)
                                              : Socket::Connect(ticket_, timeout));
      peer_.emplace(std::move(peer));
      listener_.reset();
    }
    if (ticket_.empty()) {
      const at::Tensor host = flat.cpu();
      return peer_->Send({static_cast<const char*>(host.data_ptr()), host.nbytes()});
    }
    const at::Tensor host = flat.is_cpu() ? flat : at::empty_like(flat, at::kCPU);
    RETURN_IF_ERROR(peer_->Receive({static_cast<char*>(host.data_ptr()), host.nbytes()}));
    if (!flat.is_cpu()) flat.copy_(host);
    return absl::OkStatus();
  }

 private:
  const std::string ticket_;  // Only the receiver has one.
  std::optional<Socket> listener_, peer_;
};

}  // namespace

absl::StatusOr<LinkOffer> OfferLink(const std::string& transport, const std::string& host) {
  if (transport == "nccl") {
    ASSIGN_OR_RETURN(const std::string id, NewNcclId());
    ASSIGN_OR_RETURN(auto link, MakeNcclLink(id, /*sender=*/true));
    return LinkOffer{std::move(link), "nccl " + id};
  }
  ASSIGN_OR_RETURN(Socket listener, Socket::Listen(host, 0));
  const std::string ticket = "tcp " + listener.ticket();
  return LinkOffer{std::make_unique<TcpLink>(std::move(listener)), ticket};
}

absl::StatusOr<std::unique_ptr<AdapterLink>> AcceptLink(const std::string& ticket) {
  if (ticket.starts_with("nccl ")) return MakeNcclLink(ticket.substr(5), /*sender=*/false);
  if (ticket.starts_with("tcp ")) return std::make_unique<TcpLink>(ticket.substr(4));
  return Fault("the learner's offer of an adapter link is not valid");
}

}  // namespace cohort
