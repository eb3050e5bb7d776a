#include "runtime/comm/adapter_link.h"

#include <functional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "runtime/base/status.h"
#include "runtime/comm/collective.h"
#include "runtime/comm/nccl_link.h"
#include "runtime/comm/socket.h"

namespace cohort {
namespace {

class GlooLink : public AdapterLink {
 public:
  using Meet = std::function<absl::StatusOr<Socket>(absl::Duration timeout)>;

  GlooLink(Meet meet, int rank, std::string own_host)
      : meet_(std::move(meet)), options_{.rank = rank, .size = 2, .host = std::move(own_host)} {}

  absl::Status Transfer(const at::Tensor& flat, absl::Duration timeout) override {
    if (!pair_) {
      ASSIGN_OR_RETURN(Socket connection, std::exchange(meet_, nullptr)(timeout));
      options_.timeout = timeout;
      ASSIGN_OR_RETURN(pair_,
                       Collective::Create(Rendezvous::Pair(std::move(connection)), options_));
    }
    const at::Tensor host = flat.cpu();
    RETURN_IF_ERROR(pair_->BroadcastFromFirst(host));
    if (options_.rank == 1 && !flat.is_cpu()) flat.copy_(host);
    return absl::OkStatus();
  }

 private:
  Meet meet_;
  Collective::Options options_;
  std::unique_ptr<Collective> pair_;
};

}  // namespace

absl::StatusOr<LinkOffer> OfferLink(const std::string& transport, const std::string& host) {
  if (transport == "nccl") {
    ASSIGN_OR_RETURN(const std::string id, NewNcclId());
    ASSIGN_OR_RETURN(auto link, MakeNcclLink(id, /*sender=*/true));
    return LinkOffer{std::move(link), "nccl " + id};
  }
  ASSIGN_OR_RETURN(Socket socket, Socket::Listen(host, 0));
  const auto listener = std::make_shared<Socket>(std::move(socket));
  return LinkOffer{std::make_unique<GlooLink>(std::bind_front(&Socket::Accept, listener), 0, host),
                   absl::StrCat("gloo ", listener->port(), " ", host)};
}

absl::StatusOr<std::unique_ptr<AdapterLink>> AcceptLink(const std::string& ticket,
                                                        const std::string& host) {
  if (ticket.starts_with("nccl ")) return MakeNcclLink(ticket.substr(5), /*sender=*/false);
  const std::vector<std::string> words = absl::StrSplit(ticket, ' ');
  if (int port = 0; words.size() == 3 && words[0] == "gloo" && absl::SimpleAtoi(words[1], &port)) {
    return std::make_unique<GlooLink>(std::bind_front(&Socket::Connect, words[2], port), 1, host);
  }
  return Fault("the learner's offer of an adapter link is not valid");
}

}  // namespace cohort
