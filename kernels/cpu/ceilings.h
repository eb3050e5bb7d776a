#pragma once

#include <c10/core/ScalarType.h>

namespace cohort::kernels::cpu {

// Per second, on LibTorch's threads.
struct Ceilings {
  double flops = 0;  // Of a large product: with packed weights or ATen's own, whichever is faster.
  double bandwidth = 0;  // Of a large copy, read plus written.
};

// The best of several tries, which take about half a second together.
Ceilings MeasureCeilings(c10::ScalarType type);

}  // namespace cohort::kernels::cpu
