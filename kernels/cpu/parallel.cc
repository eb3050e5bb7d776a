#include "kernels/cpu/parallel.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>

namespace cohort::kernels::cpu {

void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t)> body) {
  constexpr int64_t kCostOfAShare = 1 << 16;
  const int64_t share = std::max<int64_t>(1, kCostOfAShare / std::max<int64_t>(1, cost));
  // Attention's items differ much in cost, so threads take shares as they become free.
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, count, share, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (int64_t first = 0; (first = next.fetch_add(share)) < count;) {
      for (int64_t i = first; i < std::min(first + share, count); ++i) body(i);
    }
  });
}

}  // namespace cohort::kernels::cpu
