#include "learner/cluster/rank_group.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "runtime/base/status.h"
#include "runtime/base/version.h"
#include "runtime/rpc/failure.h"

namespace cohort {
namespace {

// Images and routing can make a rank's share larger than a message may be, so its prompts and
// micro-batches go ahead, one at a time.
void SendParts(v1::ComputeGradient& work, const std::function<void(v1::RankCommand)>& send) {
  for (v1::TrainingPrompt& prompt : *work.mutable_prompts()) {
    v1::RankCommand part;
    *part.mutable_compute_part()->add_prompts() = std::move(prompt);
    send(std::move(part));
  }
  for (v1::MicroBatch& batch : *work.mutable_micro_batches()) {
    v1::RankCommand part;
    *part.mutable_compute_part()->add_micro_batches() = std::move(batch);
    send(std::move(part));
  }
  work.clear_prompts();
  work.clear_micro_batches();
}

}  // namespace

RankGroup::RankGroup(LocalRank local, int size, const Deadlines& deadlines)
    : local_(std::move(local)), size_(size), deadlines_(deadlines), ranks_(size) {
  for (int index = 0; index < size; ++index) ranks_[index].status.set_rank(index);
  ranks_[0].joined = true;
  ranks_[0].speed = local_.speed;
  ranks_[0].status.set_device(local_.device);
}

absl::StatusOr<int> RankGroup::Join(const v1::RankHello& hello,
                                    std::function<void(v1::RankCommand)> send) {
  const int index = hello.rank();
  if (hello.release() != Version()) {
    return InputError("rank ", index, " runs Cohort ", hello.release(), " and rank 0 runs ",
                      AbslView(Version()));
  }
  if (index < 1 || index >= size())
    return InputError("there is no rank ", index, " among ", size());
  if ((hello.device() != "cpu") != on_gpu()) {
    return InputError("rank ", index, " is on ", hello.device(), " and rank 0 on ", local_.device,
                      ". All ranks need the same kind of device.");
  }
  absl::MutexLock lock(&mutex_);
  Rank& rank = ranks_[index];
  if (rank.joined) return Fault("rank ", index, " has joined before");
  rank.joined = true;
  if (hello.speed() > 0) rank.speed = hello.speed();
  rank.status.set_device(hello.device());
  rank.send = std::move(send);
  return index;
}

absl::Status RankGroup::Receive(int index, const v1::RankReply& reply) {
  absl::MutexLock lock(&mutex_);
  Rank& rank = ranks_[index];
  if (reply.has_heartbeat()) {
    *rank.status.mutable_memory() = reply.heartbeat();
  } else {
    rank.reply = reply.result();
    if (reply.has_failed()) rank.reply = FromFailure(reply.failed());
    --rank.unanswered;
  }
  return absl::OkStatus();
}

void RankGroup::Leave(int rank, absl::string_view reason) {
  absl::MutexLock lock(&mutex_);
  ranks_[rank].send = nullptr;
  Break(absl::StrCat("learner rank ", rank, " was lost: ", reason));
}

bool RankGroup::StopRequested(const Stop& stop) {
  if (!stop) return false;
  mutex_.Unlock();
  const bool requested = stop();
  mutex_.Lock();
  return requested;
}

absl::Status RankGroup::Connect(const Stop& stop) {
  if (size() == 1) return absl::OkStatus();
  {
    absl::MutexLock lock(&mutex_);
    const auto settled = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return !health_.ok() || std::ranges::all_of(ranks_, &Rank::joined);
    };
    const absl::Time deadline = absl::Now() + deadlines_.join;
    while (!mutex_.AwaitWithTimeout(absl::Condition(&settled), kPollInterval)) {
      if (StopRequested(stop)) return absl::CancelledError("stopped while waiting for the ranks");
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
  if (rank > 0 && command.has_compute()) SendParts(*command.mutable_compute(), ranks_[rank].send);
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
  const auto strands_others = [&](const Rank& rank) {
    return failed(rank) && size() > 1 && (collective || IsDeviceFault(rank.reply.status()));
  };
  const auto broken = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !health_.ok(); };
  const auto settled = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return broken() || std::ranges::none_of(ranks_, &Rank::unanswered) ||
           std::ranges::any_of(ranks_, strands_others);
  };
  const absl::Time deadline = absl::Now() + limit;
  while (!mutex_.AwaitWithTimeout(absl::Condition(&settled), kPollInterval)) {
    if (!interrupted_ && (std::ranges::any_of(ranks_, failed) || StopRequested(stop))) {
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
    if (!failed(rank) || !(error.ok() || (absl::IsCancelled(error) && !IsNoRoom(error)))) continue;
    error = rank.reply.status();
    if (size() > 1 && ExitCode(error) != 2) {
      error = WithContext(error, absl::StrCat("learner rank ", rank.status.rank()));
    }
  }
  if (std::ranges::any_of(ranks_, strands_others)) {
    Interrupt();
    // A dead rank's peers notice first, but its stream tells who it was.
    mutex_.AwaitWithTimeout(absl::Condition(&broken), absl::Seconds(2));
    Break(error.message());
  }
  if (IsDeviceFault(error)) Break(error.message());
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
  const auto answered = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return ranks_[0].unanswered == 0;
  };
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
  const auto gone = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return std::ranges::none_of(ranks_, [](const Rank& rank) { return rank.send != nullptr; });
  };
  mutex_.AwaitWithTimeout(absl::Condition(&gone), absl::Seconds(2));
}

absl::Status RankGroup::health() const {
  absl::MutexLock lock(&mutex_);
  return health_;
}

double RankGroup::SpeedOf(int rank) const {
  absl::MutexLock lock(&mutex_);
  return ranks_[rank].speed;
}

void RankGroup::Abandon(absl::string_view cause) {
  absl::MutexLock lock(&mutex_);
  Break(cause);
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
