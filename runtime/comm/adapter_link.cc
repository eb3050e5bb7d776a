#include "runtime/comm/adapter_link.h"

#include <functional>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/synchronization/mutex.h"
#include "runtime/base/hash.h"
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

struct Mailbox {
  absl::Mutex mutex;
  at::Tensor posted ABSL_GUARDED_BY(mutex);
};

// The mailboxes that were offered, by ticket.
absl::Mutex mailboxes_mutex(absl::kConstInit);
auto& Mailboxes() {
  static auto* const mailboxes = new std::map<std::string, std::weak_ptr<Mailbox>>;
  return *mailboxes;
}

class LocalLink : public AdapterLink {
 public:
  LocalLink(std::shared_ptr<Mailbox> mailbox, bool sender)
      : mailbox_(std::move(mailbox)), sender_(sender) {}

  absl::Status Transfer(const at::Tensor& flat, absl::Duration timeout) override {
    absl::MutexLock lock(&mailbox_->mutex);
    if (sender_) mailbox_->posted = flat;
    const auto my_turn = [this]() ABSL_SHARED_LOCKS_REQUIRED(mailbox_->mutex) {
      return mailbox_->posted.defined() != sender_;
    };
    const bool met = mailbox_->mutex.AwaitWithTimeout(absl::Condition(&my_turn), timeout);
    // Both threads use the default stream, which orders this copy before the next update.
    if (met && !sender_) flat.copy_(mailbox_->posted);
    mailbox_->posted.reset();
    return met ? absl::OkStatus() : absl::DeadlineExceededError("the other side did not answer");
  }

 private:
  const std::shared_ptr<Mailbox> mailbox_;
  const bool sender_;
};

}  // namespace

absl::StatusOr<LinkOffer> OfferLink(const std::string& transport, const std::string& host) {
  if (transport == "nccl") {
    ASSIGN_OR_RETURN(const std::string id, NewNcclId());
    ASSIGN_OR_RETURN(auto link, MakeNcclLink(id, /*sender=*/true));
    return LinkOffer{std::move(link), "nccl " + id};
  }
  if (transport == "gloo") {
    ASSIGN_OR_RETURN(Socket socket, Socket::Listen(host, 0));
    const auto listener = std::make_shared<Socket>(std::move(socket));
    return LinkOffer{
        std::make_unique<GlooLink>(std::bind_front(&Socket::Accept, listener), 0, host),
        absl::StrCat("gloo ", listener->port(), " ", host)};
  }
  const auto mailbox = std::make_shared<Mailbox>();
  const std::string ticket = "local " + RandomHex(8);
  absl::MutexLock lock(&mailboxes_mutex);
  std::erase_if(Mailboxes(), [](const auto& entry) { return entry.second.expired(); });
  Mailboxes()[ticket] = mailbox;
  return LinkOffer{std::make_unique<LocalLink>(mailbox, /*sender=*/true), ticket};
}

absl::StatusOr<std::unique_ptr<AdapterLink>> AcceptLink(const std::string& ticket,
                                                        const std::string& host) {
  if (ticket.starts_with("nccl ")) return MakeNcclLink(ticket.substr(5), /*sender=*/false);
  const std::vector<std::string> words = absl::StrSplit(ticket, ' ');
  if (int port = 0; words.size() == 3 && words[0] == "gloo" && absl::SimpleAtoi(words[1], &port)) {
    return std::make_unique<GlooLink>(std::bind_front(&Socket::Connect, words[2], port), 1, host);
  }
  absl::MutexLock lock(&mailboxes_mutex);
  if (auto mailbox = Mailboxes()[ticket].lock()) {
    return std::make_unique<LocalLink>(std::move(mailbox), /*sender=*/false);
  }
  return Fault("the learner's offer of an adapter link is not valid");
}

}  // namespace cohort
