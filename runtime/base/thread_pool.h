#pragma once

#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace cohort {

// Starts tasks in the order given. The destructor waits for the running ones and drops the rest.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  template <typename Function>
  auto Run(Function function) -> std::future<decltype(function())> {
    auto task = std::make_shared<std::packaged_task<decltype(function())()>>(std::move(function));
    auto result = task->get_future();
    absl::MutexLock lock(&mutex_);
    tasks_.emplace_back([task] { (*task)(); });
    return result;
  }

 private:
  void Work();

  absl::Mutex mutex_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace cohort
