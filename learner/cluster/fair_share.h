#pragma once

#include <functional>
#include <map>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace cohort {

// Gives the learners to one job at a time, so that jobs which always have work get time in
// proportion to their weights. This is start-time fair queuing: the turn goes to whoever has had
// the least time for its weight, and no job saves time up while it is away. Thread-safe.
class FairShare {
 public:
  enum class Work {
    kStep,
    kBrief,  // Such as a save, or a job's start or end. It goes before any step.
  };
  // Polled without the lock. It may be empty.
  using Stop = std::function<bool()>;

  // False if `stop` came first.
  bool Acquire(uint64_t job, Work work, const Stop& stop);
  // Counts the time since Acquire against the job.
  void Release(uint64_t job, double weight);
  // Returns once each job that now has the turn, or waits for it, has had it.
  void AwaitOthers(uint64_t job, const Stop& stop);
  void Forget(uint64_t job);

 private:
  struct Job {
    double used = 0;  // Seconds for its weight.
    std::optional<Work> wants;
    int64_t turns = 0;
    absl::Time left = absl::InfinitePast();
    bool returns_soon = false;  // As it did the last time.
  };

  bool IsNext(uint64_t job) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Waits until `ready`, which may also depend on the time.
  bool Await(const std::function<bool()>& ready, const Stop& stop)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::map<uint64_t, Job> jobs_ ABSL_GUARDED_BY(mutex_);
  std::optional<uint64_t> holder_ ABSL_GUARDED_BY(mutex_);
  bool holder_came_soon_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time acquired_ ABSL_GUARDED_BY(mutex_);
  double clock_ ABSL_GUARDED_BY(mutex_) = 0;  // What the last job to begin a step had used.
};

}  // namespace cohort
