#pragma once

#include <deque>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace cohort {

// A lock on the memory that generating and learning use in turn. It goes to whoever asked first.
class DeviceTurn {
 public:
  struct Wait {
    absl::Time since;
    double weight = 1;  // Of its job, which tells the holder how soon to give way.
  };

  void lock(double weight = 1) {
    absl::MutexLock lock(&mutex_);
    const uint64_t ticket = served_ + asked_.size();
    asked_.push_back({absl::Now(), weight});
    const auto is_up = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return served_ == ticket; };
    mutex_.Await(absl::Condition(&is_up));
  }

  void unlock() {
    absl::MutexLock lock(&mutex_);
    asked_.pop_front();
    ++served_;
  }

  // The next in line, if there is one.
  std::optional<Wait> Next() const {
    absl::MutexLock lock(&mutex_);
    return asked_.size() > 1 ? std::optional(asked_[1]) : std::nullopt;
  }

 private:
  mutable absl::Mutex mutex_;
  std::deque<Wait> asked_ ABSL_GUARDED_BY(mutex_);  // The holder is first.
  uint64_t served_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace cohort
