#include "kernels/cpu/parallel.h"

#include <ATen/Parallel.h>
#include <omp.h>

#include <algorithm>
#include <atomic>

#include "absl/time/clock.h"
#include "kernels/cpu/threads.h"
#include "runtime/base/cpu_board.h"

namespace cohort::kernels::cpu {
namespace {

// While it lives, the calling thread is on the process's CpuBoard, if there is one. ATen's ops keep
// the number of threads that it last had.
class Computing {
 public:
  Computing() {
    if (board_ == nullptr) return;
    at::internal::lazy_init_num_threads();
    omp_set_num_threads(board_->Begin(Place(), absl::Now()));
  }
  ~Computing() {
    if (board_ != nullptr) board_->End(Place(), absl::Now());
  }

 private:
  int Place() const {
    thread_local const int place = board_->TakePlace();
    return place;
  }

  CpuBoard* const board_ = CpuBoard::Joined();
};

}  // namespace

void ReleaseThreads() { omp_pause_resource_all(omp_pause_soft); }

void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t)> body) {
  constexpr int64_t kCostOfAShare = 1 << 16;
  const int64_t share = std::max<int64_t>(1, kCostOfAShare / std::max<int64_t>(1, cost));
  const Computing computing;
  // Attention's items differ much in cost, so threads take shares as they become free.
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, count, share, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (int64_t first = 0; (first = next.fetch_add(share)) < count;) {
      for (int64_t i = first; i < std::min(first + share, count); ++i) body(i);
    }
  });
}

}  // namespace cohort::kernels::cpu
