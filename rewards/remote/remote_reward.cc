#include "rewards/remote/remote_reward.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "rewards/remote/connect.h"
#include "runtime/base/log.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// A server that hangs on so many single completions, and has scored none, is down.
constexpr int kSinglesToDoubt = 3;
// Each metric becomes a column of the logs and a Prometheus series.
constexpr size_t kMaxMetrics = 64;
constexpr size_t kMaxMetricNameBytes = 100;

bool CompletionMayCause(const absl::Status& failure) {
  return absl::IsInternal(failure) || absl::IsDeadlineExceeded(failure);
}

void FailNonFinite(v1::RewardOutcome& outcome) {
  for (v1::RewardScore& score : *outcome.mutable_scores()) {
    if (std::isfinite(score.value())) continue;
    score.clear_value();
    score.set_failed(true);
    outcome.set_error("a score is not a finite number");
  }
}

void DropUnusableMetrics(v1::RewardOutcome& outcome) {
  std::vector<std::string> names;
  for (const auto& [name, value] : outcome.metrics()) names.push_back(name);
  std::ranges::sort(names);
  size_t kept = 0;
  for (const std::string& name : names) {
    const bool usable = !name.empty() && name.size() <= kMaxMetricNameBytes &&
                        std::isfinite(outcome.metrics().at(name));
    if (!usable || ++kept > kMaxMetrics) outcome.mutable_metrics()->erase(name);
  }
}

}  // namespace

RemoteReward::RemoteReward(const v1::JobSpec& job, const v1::RewardSpec& spec)
    : spec_(spec),
      addresses_(absl::StrSplit(spec.has_grpc() ? spec.grpc() : spec.http(), ',')),
      balancer_(addresses_.size()) {
  for (const std::string& address : addresses_) {
    endpoints_.push_back(spec.has_grpc() ? MakeGrpcEndpoint(job, spec, address)
                                         : MakeHttpEndpoint(spec, address));
  }
}

absl::StatusOr<v1::RewardOutcome> RemoteReward::Call(int address, const RewardGroup& group,
                                                     absl::Duration timeout) {
  absl::StatusOr<v1::RewardOutcome> outcome =
      Catching([&] { return endpoints_[address]->Call(group, timeout); });
  if (outcome.ok() && outcome->scores().size() != group.completions.size()) {
    outcome =
        absl::DataLossError(absl::StrCat("the reply has ", outcome->scores_size(), " scores for ",
                                         group.completions.size(), " completions"));
  }
  if (!outcome.ok()) {
    return absl::Status(outcome.status().code(),
                        Quote(addresses_[address], outcome.status().message()));
  }
  FailNonFinite(*outcome);
  DropUnusableMetrics(*outcome);
  if (!outcome->error().empty()) outcome->set_error(Quote(addresses_[address], outcome->error()));
  return outcome;
}

bool RemoteReward::WaitToRetry(int retry) {
  const double jitter = (Mix(absl::GetCurrentTimeNanos()) >> 11) * 0x1p-53;
  return !cancelled_.WaitForNotificationWithTimeout(Backoff(retry, jitter));
}

absl::StatusOr<v1::RewardOutcome> RemoteReward::Score(const RewardGroup& group) {
  absl::StatusOr<v1::RewardOutcome> whole = Send(group, spec_.max_retries());
  if (!CompletionMayCause(whole.status()) || group.completions.size() < 2) return whole;
  v1::RewardOutcome outcome;
  bool any_scored = false;
  for (const ScoredText& completion : group.completions) {
    const absl::StatusOr<v1::RewardOutcome> single =
        Send({group.prompt, {completion}, group.step, group.max_length, group.id}, /*retries=*/0);
    if (single.ok()) {
      outcome.MergeFrom(*single);
      any_scored = true;
      continue;
    }
    outcome.add_scores()->set_failed(true);
    outcome.set_error(std::string(single.status().message()));
    // Only slow failures are worth cutting short.
    const bool slow = absl::IsDeadlineExceeded(single.status());
    if (!CompletionMayCause(single.status()) ||
        (slow && !any_scored && outcome.scores_size() >= kSinglesToDoubt)) {
      return whole;
    }
  }
  return any_scored ? outcome : whole;
}

absl::StatusOr<v1::RewardOutcome> RemoteReward::Send(const RewardGroup& group, int retries) {
  for (int retry = 0;; ++retry) {
    mutex_.Lock();
    const int address = balancer_.Begin(absl::Now());
    mutex_.Unlock();
    absl::StatusOr<v1::RewardOutcome> outcome =
        Call(address, group, absl::Seconds(spec_.timeout_seconds()));
    const bool settled = outcome.ok() || absl::IsInvalidArgument(outcome.status());
    mutex_.Lock();
    balancer_.End(address, settled, absl::Now());
    const bool another_works = balancer_.AnyHealthy();
    mutex_.Unlock();

    if (settled || retry == retries || cancelled_.HasBeenNotified()) return outcome;
    if (another_works) continue;
    if (absl::IsFailedPrecondition(outcome.status()) || !WaitToRetry(retry)) return outcome;
  }
}

absl::Status RemoteReward::Probe() {
  const RewardGroup nothing = {.prompt = std::make_shared<v1::Prompt>()};
  for (int retry = 0;; ++retry) {
    std::vector<std::string> silent;
    for (size_t address = 0; address < addresses_.size(); ++address) {
      // Any other error is an answer: a server need not cope with an empty request.
      const absl::Status status =
          Call(address, nothing, absl::Seconds(spec_.timeout_seconds())).status();
      if (absl::IsFailedPrecondition(status)) return InputError(status.message());
      if (absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status))
        silent.emplace_back(status.message());
    }
    if (silent.size() < addresses_.size()) {
      for (const std::string& error : silent) {
        LogWarning("reward ", spec_.name(), " starts without ", error);
      }
      return absl::OkStatus();
    }
    if (retry == spec_.max_retries() || !WaitToRetry(retry)) {
      return Fault("cannot reach ", silent.back(), ". Start the server, or correct its address.");
    }
  }
}

void RemoteReward::Cancel() {
  absl::MutexLock lock(&mutex_);
  if (!cancelled_.HasBeenNotified()) cancelled_.Notify();
  for (const auto& endpoint : endpoints_) endpoint->Cancel();
}

}  // namespace cohort
