#pragma once

#include <functional>
#include <map>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace cohort {

// Gives the learners to one job at a time, so that jobs which always have work get time in
// proportion to their weights. This is start-time fair queuing: the turn goes to whoever has had
// the least time for its weight, and no job saves time up while it is away. A long step
// pauses for the jobs whose own are far shorter. Thread-safe.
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
  // How long the holder may go on before it calls Pause.
  absl::Duration TimeToPause(uint64_t job, double weight);
  // If the holder's time is up, lets those that are next have the turn. It has it again afterwards,
  // and soon if `stop` comes.
  void Pause(uint64_t job, double weight, const Stop& stop);
  // Returns once each job that now has the turn, or waits for it, has had it. It does not wait for
  // a step that has paused.
  void AwaitOthers(uint64_t job, const Stop& stop);
  void Forget(uint64_t job);

 private:
  struct Job {
    double used = 0;    // Seconds for its weight.
    double weight = 1;  // When it last left.
    std::optional<Work> wants;
    int64_t turns = 0;
    absl::Time left = absl::InfinitePast();
    bool returns_soon = false;  // As it did the last time.
    double step = 0;            // What its last step added to `used`.
    double before_pause = 0;    // What this one has, until its last pause.
    bool has_paused = false;
  };

  // How much longer the holder may keep the others waiting.
  absl::Duration TimeLeft(uint64_t job, double weight) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void Leave(uint64_t job, double weight, bool pauses) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsNext(uint64_t job) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Waits until `ready`, which may also depend on the time.
  bool Await(const std::function<bool()>& ready, const Stop& stop)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::map<uint64_t, Job> jobs_ ABSL_GUARDED_BY(mutex_);
  std::optional<uint64_t> holder_ ABSL_GUARDED_BY(mutex_);
  bool holder_steps_ ABSL_GUARDED_BY(mutex_) = false;
  bool holder_came_soon_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time acquired_ ABSL_GUARDED_BY(mutex_);
  double clock_ ABSL_GUARDED_BY(mutex_) = 0;  // What the last job to begin a step had used.
};

}  // namespace cohort
