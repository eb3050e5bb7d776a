#include "learner/leader/rank_group.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "cohort/v1/rank.grpc.pb.h"
#include "runtime/base/status.h"
#include "runtime/base/version.h"
#include "runtime/rpc/failure.h"
#include "runtime/rpc/live_stream.h"
#include "runtime/rpc/transport.h"

namespace cohort {
namespace {

// Calls `stop` without the mutex, since it may ask for the group's health.
bool StopRequested(absl::Mutex& mutex, const RankGroup::Stop& stop) {
  if (!stop) return false;
  mutex.Unlock();
  const bool requested = stop();
  mutex.Lock();
  return requested;
}

}  // namespace

class RankGroup::Service : public v1::RankService::Service {
 public:
  explicit Service(RankGroup& group) : group_(group) {}

  grpc::Status Follow(grpc::ServerContext* context,
                      grpc::ServerReaderWriter<v1::RankCommand, v1::RankReply>* call) override {
    LiveStream<v1::RankReply, v1::RankCommand> stream(call, context, group_.deadlines_.heartbeat,
                                                      [] { return v1::RankCommand(); });
    v1::RankReply reply;
    while (!reply.has_hello()) {
      if (!stream.Read(&reply)) return grpc::Status::CANCELLED;
    }
    const int index = reply.hello().rank();
    {
      absl::MutexLock lock(&group_.mutex_);
      if (const absl::Status status = Check(reply.hello()); !status.ok()) return ToGrpc(status);
      Rank& rank = group_.ranks_[index];
      rank.joined = true;
      rank.status.set_device(reply.hello().device());
      rank.send = [&](v1::RankCommand command) { stream.Send(std::move(command)); };
    }
    Rank& rank = group_.ranks_[index];
    while (stream.Read(&reply)) {
      absl::MutexLock lock(&group_.mutex_);
      if (reply.has_heartbeat()) {
        *rank.status.mutable_memory() = reply.heartbeat();
        continue;
      }
      rank.reply = reply.result();
      if (reply.has_failed()) rank.reply = FromFailure(reply.failed());
      --rank.unanswered;
    }
    absl::MutexLock lock(&group_.mutex_);
    rank.send = nullptr;
    group_.Break(
        absl::StrCat("learner rank ", index, " was lost: ",
                     stream.timed_out()
                         ? "it was silent for " + absl::FormatDuration(group_.deadlines_.heartbeat)
                         : "its connection closed"));
    return grpc::Status::OK;
  }

 private:
  absl::Status Check(const v1::RankHello& hello) const {
    if (hello.release() != Version()) {
      return InputError("rank ", hello.rank(), " runs Cohort ", hello.release(),
                        " and rank 0 runs ", AbslView(Version()));
    }
    if (hello.rank() < 1 || hello.rank() >= group_.size()) {
      return InputError("there is no rank ", hello.rank(), " among ", group_.size());
    }
    if ((hello.device() != "cpu") != group_.on_gpu()) {
      return InputError("rank ", hello.rank(), " is on ", hello.device(), " and rank 0 on ",
                        group_.local_.device, ". All ranks need the same kind of device.");
    }
    if (group_.ranks_[hello.rank()].joined)
      return Fault("rank ", hello.rank(), " has joined before");
    return absl::OkStatus();
  }

  RankGroup& group_;
};

RankGroup::RankGroup(LocalRank local, int size, const Deadlines& deadlines)
    : local_(std::move(local)),
      deadlines_(deadlines),
      service_(std::make_unique<Service>(*this)),
      ranks_(size) {
  for (int index = 0; index < size; ++index) ranks_[index].status.set_rank(index);
  ranks_[0].joined = true;
  ranks_[0].status.set_device(local_.device);
}

RankGroup::~RankGroup() = default;

grpc::Service* RankGroup::service() { return service_.get(); }

absl::Status RankGroup::Connect(const Stop& stop) {
  if (size() == 1) return absl::OkStatus();
  {
    absl::MutexLock lock(&mutex_);
    const auto settled = [this] {
      return !health_.ok() || std::ranges::all_of(ranks_, &Rank::joined);
    };
    const absl::Time deadline = absl::Now() + deadlines_.join;
    while (!mutex_.AwaitWithTimeout(absl::Condition(&settled), kPollInterval)) {
      if (StopRequested(mutex_, stop))
        return absl::CancelledError("stopped while waiting for the ranks");
      if (absl::Now() < deadline) continue;
      std::vector<int> missing;
      for (const Rank& rank : ranks_) {
        if (!rank.joined) missing.push_back(rank.status.rank());
      }
      Break(absl::StrCat("learner rank ", absl::StrJoin(missing, ", "), " did not join in ",
                         absl::FormatDuration(deadlines_.join)));
    }
  }
  v1::RankCommand command;
  command.set_connect(true);
  return RunOnAll(command).status();
}

void RankGroup::Break(absl::string_view cause) {
  if (health_.ok() && !dismissed_) health_ = absl::AbortedError(cause);
  interrupted_ = true;
}

void RankGroup::Send(int rank, v1::RankCommand command) {
  ++ranks_[rank].unanswered;
  if (rank > 0) return ranks_[rank].send(std::move(command));
  interrupted_ = !health_.ok();
  executor_.Run([this, command = std::move(command)]() mutable {
    auto reply = local_.execute(std::move(command), [this] { return interrupted_.load(); });
    absl::MutexLock lock(&mutex_);
    ranks_[0].reply = std::move(reply);
    --ranks_[0].unanswered;
  });
}

void RankGroup::Interrupt() {
  interrupted_ = true;
  v1::RankCommand command;
  command.set_interrupt(true);
  for (const Rank& rank : ranks_) {
    if (rank.send) rank.send(command);
  }
}

absl::Status RankGroup::AwaitReplies(absl::Duration limit, bool collective, const Stop& stop) {
  const auto failed = [](const Rank& rank) { return rank.unanswered == 0 && !rank.reply.ok(); };
  const auto broken = [this] { return !health_.ok(); };
  const auto settled = [&] {
    return broken() || std::ranges::none_of(ranks_, &Rank::unanswered) ||
           (collective && std::ranges::any_of(ranks_, failed));
  };
  const absl::Time deadline = absl::Now() + limit;
  while (!mutex_.AwaitWithTimeout(absl::Condition(&settled), kPollInterval)) {
    if (!interrupted_ && (std::ranges::any_of(ranks_, failed) || StopRequested(mutex_, stop))) {
      Interrupt();
    }
    const auto late = std::ranges::find_if(ranks_, &Rank::unanswered);
    if (absl::Now() < deadline || late == ranks_.end()) continue;
    Break(absl::StrCat("learner rank ", late->status.rank(), " did not answer in ",
                       absl::FormatDuration(limit)));
  }

  absl::Status error;
  for (const Rank& rank : ranks_) {
    // The ranks that were interrupted because another failed are not the cause.
    if (!failed(rank) || !(error.ok() || absl::IsCancelled(error))) continue;
    error = rank.reply.status();
    if (size() > 1 && ExitCode(error) != 2) {
      error = WithContext(error, absl::StrCat("learner rank ", rank.status.rank()));
    }
  }
  if (collective && !error.ok()) {
    // A dead rank's peers notice first, but its stream tells who it was.
    mutex_.AwaitWithTimeout(absl::Condition(&broken), absl::Seconds(2));
    Break(error.message());
  }
  if (SpoilsDevice(error)) Break(error.message());
  return broken() ? health_ : error;
}

absl::StatusOr<std::vector<v1::RankResult>> RankGroup::Run(std::vector<v1::RankCommand> commands,
                                                           const Stop& stop) {
  const v1::RankCommand& first = commands.front();
  const bool collective =
      size() > 1 && (first.has_connect() || first.has_share_state() || first.has_update());
  const absl::Duration limit = first.has_start()     ? deadlines_.load
                               : first.has_compute() ? deadlines_.compute
                                                     : deadlines_.collective;
  absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(health_);
  interrupted_ = false;
  for (int index = 0; index < size(); ++index) {
    ranks_[index].reply = v1::RankResult();
    if (commands[index].kind_case() != v1::RankCommand::KIND_NOT_SET) {
      Send(index, std::move(commands[index]));
    }
  }
  RETURN_IF_ERROR(AwaitReplies(limit, collective, stop));
  std::vector<v1::RankResult> results;
  for (const Rank& rank : ranks_) results.push_back(*rank.reply);
  return results;
}

absl::StatusOr<std::vector<v1::RankResult>> RankGroup::RunOnAll(const v1::RankCommand& command,
                                                                const Stop& stop) {
  return Run(std::vector(size(), command), stop);
}

absl::Status RankGroup::RunLocally(v1::RankCommand command) {
  absl::MutexLock lock(&mutex_);
  const absl::Duration limit = health_.ok() ? deadlines_.collective : absl::Seconds(15);
  Send(0, std::move(command));
  const auto answered = [this] { return ranks_[0].unanswered == 0; };
  if (mutex_.AwaitWithTimeout(absl::Condition(&answered), limit)) return ranks_[0].reply.status();
  Break(absl::StrCat("learner rank 0 did not answer in ", absl::FormatDuration(limit)));
  return health_;
}

void RankGroup::Dismiss(const absl::Status& status) {
  absl::MutexLock lock(&mutex_);
  dismissed_ = true;
  v1::RankCommand command;
  command.set_exit(ToValidUtf8(status.message()));
  for (const Rank& rank : ranks_) {
    if (rank.send) rank.send(command);
  }
  const auto gone = [this] {
    return std::ranges::none_of(ranks_, [](const Rank& rank) { return rank.send != nullptr; });
  };
  mutex_.AwaitWithTimeout(absl::Condition(&gone), absl::Seconds(2));
}

absl::Status RankGroup::health() const {
  absl::MutexLock lock(&mutex_);
  return health_;
}

void RankGroup::Describe(v1::ClusterStatus& status) const {
  const v1::MemoryUse memory = local_.memory();
  absl::MutexLock lock(&mutex_);
  for (int index = 0; index < size(); ++index) {
    if (index == status.ranks_size()) status.add_ranks();
    status.mutable_ranks(index)->MergeFrom(ranks_[index].status);
  }
  *status.mutable_ranks(0)->mutable_memory() = memory;
}

}  // namespace cohort
