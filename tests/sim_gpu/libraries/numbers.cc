#include "tests/sim_gpu/libraries/numbers.h"

namespace sim_gpu {
namespace {

__attribute__((target_clones("arch=x86-64-v3", "default"))) float VectorDot(const float* a,
                                                                            const float* b,
                                                                            int64_t count) {
  constexpr int kLanes = 32;  // Sums of their own, so that the compiler may use vectors.
  float lanes[kLanes] = {}, sum = 0;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < count; ++i) sum += a[i] * b[i];
  for (int width = kLanes / 2; width > 0; width /= 2) {
    for (int lane = 0; lane < width; ++lane) lanes[lane] += lanes[lane + width];
  }
  return sum + lanes[0];
}

}  // namespace

float Dot(const float* a, const float* b, int64_t count) { return VectorDot(a, b, count); }

void AddScaled(float* sum, float factor, const float* x, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sum[i] += factor * x[i];
}

}  // namespace sim_gpu
