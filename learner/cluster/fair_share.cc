#include "learner/cluster/fair_share.h"

#include <algorithm>

#include "absl/time/clock.h"

namespace cohort {
namespace {

// Between two steps a job is away for a moment, to log one and gather the next. The turn waits this
// long for it, or two jobs would alternate whatever their weights.
constexpr absl::Duration kMoment = absl::Milliseconds(50);
// A job keeps another waiting for up to this many of that one's steps, scaled by their weights. So
// the jobs of a sweep never pause for each other.
constexpr double kPatience = 2;
// Each pause makes the ranks wait for the slowest, but a job that arrives waits for the next.
constexpr absl::Duration kLongestStretch = absl::Seconds(1);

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
  // It pays for the time that the turn was kept for it, since it left or the last other job did.
  absl::Time idle = job.left;
  bool was_kept = false;
  for (const auto& [number, other] : jobs_) {
    idle = std::max(idle, other.left);
    was_kept |= job.returns_soon && !holder_ && other.wants;
  }
  if (was_kept) job.used += absl::ToDoubleSeconds(absl::Now() - idle) / job.weight;
  job.used = std::max(job.used, clock_);
  job.wants = work;
  const bool granted = Await([&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return IsNext(id); }, stop);
  job.wants.reset();
  job.returns_soon = false;
  job.turns += !granted;
  if (!granted) return false;
  holder_ = id;
  holder_steps_ = work == Work::kStep;
  holder_came_soon_ = soon && holder_steps_;
  acquired_ = absl::Now();
  if (work == Work::kStep) clock_ = std::max(clock_, job.used);
  return true;
}

void FairShare::Leave(uint64_t id, double weight, bool pauses) {
  Job& job = jobs_.at(id);
  job.left = absl::Now();
  job.weight = weight;
  const double used = absl::ToDoubleSeconds(job.left - acquired_) / weight;
  job.used += used;
  job.before_pause += used;
  if (holder_steps_ && !pauses) job.step = job.before_pause;
  if (!pauses) job.before_pause = 0;
  job.has_paused = pauses;
  job.returns_soon = holder_came_soon_ || pauses;
  ++job.turns;
  holder_.reset();
}

void FairShare::Release(uint64_t id, double weight) {
  absl::MutexLock lock(&mutex_);
  Leave(id, weight, /*pauses=*/false);
}

absl::Duration FairShare::TimeLeft(uint64_t id, double weight) const {
  absl::Duration most = absl::InfiniteDuration();
  for (const auto& [other, job] : jobs_) {
    if (other == id) continue;
    const absl::Duration patience =
        absl::Seconds(kPatience * std::max(job.step, job.before_pause) * weight);
    // One that has long been away is not about to return.
    most = std::min(most, job.wants ? patience : std::max(patience, acquired_ - job.left));
  }
  return most - (absl::Now() - acquired_);
}

absl::Duration FairShare::TimeToPause(uint64_t id, double weight) {
  absl::MutexLock lock(&mutex_);
  return std::clamp(TimeLeft(id, weight), absl::ZeroDuration(), kLongestStretch);
}

void FairShare::Pause(uint64_t id, double weight, const Stop& stop) {
  {
    absl::MutexLock lock(&mutex_);
    if (TimeLeft(id, weight) > absl::ZeroDuration()) return;
    Leave(id, weight, /*pauses=*/true);
  }
  if (!Acquire(id, Work::kStep, stop)) Acquire(id, Work::kBrief, {});
}

void FairShare::AwaitOthers(uint64_t id, const Stop& stop) {
  absl::MutexLock lock(&mutex_);
  jobs_[id].returns_soon = false;
  std::map<uint64_t, int64_t> ahead;
  for (const auto& [other, job] : jobs_) {
    if ((job.wants || holder_ == other) && !job.has_paused) ahead[other] = job.turns;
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
