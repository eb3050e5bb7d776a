#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace cohort::kernels::cpu {

// Calls body(i) for each i in [0, count) on LibTorch's threads. `cost` is about how many numbers
// one call touches; small jobs stay on the calling thread. The body may use no tensor ops.
void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t)> body);

}  // namespace cohort::kernels::cpu
