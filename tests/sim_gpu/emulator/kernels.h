#pragma once

#include <functional>

#include "tests/sim_gpu/counts.h"

namespace sim_gpu {

struct Geometry {
  unsigned x, y, z;
  int threads;
  size_t shared_bytes;
};

// What a launch of one of Cohort's kernels computes, from a copy of its argument. It faults if that
// holds an address of the host or of another device, and counts its effort.
std::function<void()> Emulate(CUstream_st* stream, const Kernel& kernel, Geometry geometry,
                              const void* argument);

}  // namespace sim_gpu
