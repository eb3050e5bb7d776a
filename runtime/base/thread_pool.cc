#include "runtime/base/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <fstream>

namespace cohort {

ThreadPool::ThreadPool(int threads) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
}

ThreadPool::~ThreadPool() {
  absl::MutexLock lock(&mutex_);
  closing_ = true;
}

void ThreadPool::Work() {
  const auto woken = [this] { return closing_ || !tasks_.empty(); };
  while (true) {
    std::function<void()> task;
    {
      absl::MutexLock lock(&mutex_, absl::Condition(&woken));
      if (closing_) return;
      task = std::move(tasks_.front());
      tasks_.pop_front();
    }
    task();
  }
}

int UsableCpus() {
  cpu_set_t allowed;
  int64_t count = ::sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : std::thread::hardware_concurrency();
  // A container's limit is a quota of time, which the affinity mask does not show.
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    count = std::min(count, (quota + period - 1) / period);
  }
  return static_cast<int>(std::max<int64_t>(count, 1));
}

}  // namespace cohort
