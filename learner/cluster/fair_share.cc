#include "learner/cluster/fair_share.h"

#include <algorithm>

#include "absl/time/clock.h"

namespace cohort {
namespace {

// Between two steps a job is away for a moment, to log one and gather the next. The turn waits this
// long for it, or two jobs would alternate whatever their weights.
constexpr absl::Duration kMoment = absl::Milliseconds(50);

}  // namespace

bool FairShare::IsNext(uint64_t id) const {
  const auto place = [](uint64_t number, const Job& job) {
    return std::tuple(job.wants != Work::kBrief, job.used, number);
  };
  const auto own = place(id, jobs_.at(id));
  return !holder_ && std::ranges::none_of(jobs_, [&](const auto& entry) {
    const Job& job = entry.second;
    return (job.wants || job.returns_soon) && place(entry.first, job) < own;
  });
}

bool FairShare::Await(const std::function<bool()>& ready, const Stop& stop) {
  while (!mutex_.AwaitWithTimeout(absl::Condition(&ready), kMoment / 4)) {
    for (auto& [id, job] : jobs_) job.returns_soon &= absl::Now() - job.left < kMoment;
    mutex_.Unlock();
    const bool stopped = stop && stop();
    mutex_.Lock();
    if (stopped) return false;
  }
  return true;
}

bool FairShare::Acquire(uint64_t id, Work work, const Stop& stop) {
  absl::MutexLock lock(&mutex_);
  Job& job = jobs_[id];
  const bool soon = absl::Now() - job.left < kMoment;
  job.used = std::max(job.used, clock_);
  job.wants = work;
  const bool granted = Await([&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return IsNext(id); }, stop);
  job.wants.reset();
  job.returns_soon = false;
  job.turns += !granted;
  if (!granted) return false;
  holder_ = id;
  holder_came_soon_ = soon && work == Work::kStep;
  acquired_ = absl::Now();
  if (work == Work::kStep) clock_ = std::max(clock_, job.used);
  return true;
}

void FairShare::Release(uint64_t id, double weight) {
  absl::MutexLock lock(&mutex_);
  Job& job = jobs_.at(id);
  job.left = absl::Now();
  job.used += absl::ToDoubleSeconds(job.left - acquired_) / weight;
  job.returns_soon = holder_came_soon_;
  ++job.turns;
  holder_.reset();
}

void FairShare::AwaitOthers(uint64_t id, const Stop& stop) {
  absl::MutexLock lock(&mutex_);
  jobs_[id].returns_soon = false;
  std::map<uint64_t, int64_t> ahead;
  for (const auto& [other, job] : jobs_) {
    if (job.wants || holder_ == other) ahead[other] = job.turns;
  }
  Await(
      [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
        for (const auto& [other, turns] : ahead) {
          if (jobs_.contains(other) && jobs_.at(other).turns == turns) return false;
        }
        return true;
      },
      stop);
}

void FairShare::Forget(uint64_t id) {
  absl::MutexLock lock(&mutex_);
  jobs_.erase(id);
}

}  // namespace cohort
