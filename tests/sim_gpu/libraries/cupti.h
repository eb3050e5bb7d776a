#pragma once

#include <cstdint>

#include "tests/sim_gpu/counts.h"

namespace sim_gpu {

// One piece of work for CUPTI's activity records, with the time that the host took to simulate it.
class Trace {
 public:
  // Without a kernel, or while nothing is recorded, it does nothing.
  explicit Trace(const Kernel* kernel);
  void End() const;

 private:
  const Kernel* const kernel_;
  const uint64_t begin_;
};

}  // namespace sim_gpu
