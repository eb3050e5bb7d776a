#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "absl/base/internal/low_level_scheduling.h"
#include "absl/base/thread_annotations.h"
#include "absl/time/time.h"

// ThreadSanitizer cannot see into the system's Abseil, so to it absl::Mutex would order nothing.
// This stands in for it, on top of a lock that it knows.
#define Mutex VisibleMutex  // low_level_scheduling.h declares the real one.
namespace absl {
inline namespace visible {

class Condition {
 public:
  explicit Condition(const bool* flag) : holds([flag] { return *flag; }) {}
  template <typename Function>
  explicit Condition(const Function* function) : holds(std::cref(*function)) {}

  std::function<bool()> holds;
};

class Mutex {
 public:
  void Lock() { mutex_.lock(); }
  void Unlock() {
    changed_.notify_all();
    mutex_.unlock();
  }

  bool AwaitWithTimeout(const Condition& condition, Duration timeout) {
    changed_.notify_all();
    std::unique_lock lock(mutex_, std::adopt_lock);
    const bool holds = changed_.wait_for(lock, ToChronoNanoseconds(timeout), condition.holds);
    lock.release();
    return holds;
  }
  bool LockWhenWithTimeout(const Condition& condition, Duration timeout) {
    Lock();
    return AwaitWithTimeout(condition, timeout);
  }
  void LockWhen(const Condition& condition) { LockWhenWithTimeout(condition, Hours(24)); }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
};

class MutexLock {
 public:
  explicit MutexLock(Mutex* mutex) : mutex_(mutex) { mutex->Lock(); }
  MutexLock(Mutex* mutex, const Condition& condition) : mutex_(mutex) {
    mutex->LockWhen(condition);
  }
  ~MutexLock() { mutex_->Unlock(); }

 private:
  Mutex* const mutex_;
};

}  // namespace visible
}  // namespace absl
