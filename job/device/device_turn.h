#pragma once

#include <deque>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace cohort {

// A lock on the memory that generating and learning use in turn. It goes to whoever asked first.
class DeviceTurn {
 public:
  void lock() {
    absl::MutexLock lock(&mutex_);
    const uint64_t ticket = served_ + asked_.size();
    asked_.push_back(absl::Now());
    const auto is_up = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return served_ == ticket; };
    mutex_.Await(absl::Condition(&is_up));
  }

  void unlock() {
    absl::MutexLock lock(&mutex_);
    asked_.pop_front();
    ++served_;
  }

  // How long the next in line has waited. Zero if there is none.
  absl::Duration LongestWait() const {
    absl::MutexLock lock(&mutex_);
    return asked_.size() > 1 ? absl::Now() - asked_[1] : absl::ZeroDuration();
  }

 private:
  mutable absl::Mutex mutex_;
  std::deque<absl::Time> asked_ ABSL_GUARDED_BY(mutex_);  // The holder is first.
  uint64_t served_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace cohort
