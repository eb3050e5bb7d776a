#include "rollout/worker/shard_line.h"

#include <bit>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr absl::Duration kLinePoll = absl::Milliseconds(50);
using Length = std::array<char, sizeof(uint64_t)>;

}  // namespace

absl::StatusOr<ShardLine> ShardLine::Open(const Options& options,
                                          const std::function<void(std::string)>& publish) {
  const Collective::Options& place = options.place;
  ShardLine line;
  if (options.needs_meeting) {
    ASSIGN_OR_RETURN(const Rendezvous store, Rendezvous::Serve(place.host, place.timeout));
    line.meeting_ = {store, place};
  }
  ASSIGN_OR_RETURN(const Socket listener, Socket::Listen(place.host, 0));
  const absl::Time deadline = absl::Now() + place.timeout;
  publish(absl::StrCat(listener.ticket(), "\n",
                       line.meeting_ ? line.meeting_->rendezvous.ticket() : ""));
  while (std::ssize(line.peers_) + 1 < place.size) {
    absl::StatusOr<Socket> peer = listener.Accept(deadline, place.timeout, options.cancelled);
    RETURN_IF_ERROR(WithContext(peer.status(), "the other shards did not connect in " +
                                                   absl::FormatDuration(place.timeout)));
    line.peers_.push_back(*std::move(peer));
  }
  return line;
}

absl::StatusOr<ShardLine> ShardLine::Join(const Options& options, const std::string& ticket) {
  const std::pair<std::string, std::string> tickets = absl::StrSplit(ticket, '\n');
  ShardLine line;
  ASSIGN_OR_RETURN(Socket first, Socket::Connect(tickets.first, options.place.timeout));
  if (options.needs_meeting) {
    ASSIGN_OR_RETURN(const Rendezvous store,
                     Rendezvous::Join(tickets.second, options.place.timeout));
    line.meeting_ = {store, options.place};
  }
  line.peers_.push_back(std::move(first));
  return line;
}

absl::Status ShardLine::Send(const v1::EngineCall& call) const {
  const auto length = std::bit_cast<Length>(uint64_t{call.ByteSizeLong()});
  std::string frame(length.begin(), length.end());
  call.AppendToString(&frame);
  for (const Socket& peer : peers_) RETURN_IF_ERROR(peer.Send(frame));
  return absl::OkStatus();
}

absl::StatusOr<std::optional<v1::EngineCall>> ShardLine::Receive(
    const std::function<bool()>& stop) const {
  const Socket& first = peers_.front();
  do {
    if (stop()) return std::nullopt;
  } while (!first.AwaitInput(kLinePoll));
  Length length;
  if (!first.Receive(length).ok()) return std::nullopt;
  std::string bytes(std::bit_cast<uint64_t>(length), '\0');
  RETURN_IF_ERROR(first.Receive(bytes));
  v1::EngineCall call;
  if (!call.ParseFromString(bytes)) return Fault("the first shard sent a malformed call");
  return call;
}

}  // namespace cohort
