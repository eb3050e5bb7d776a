#pragma once

#include "kernels/ops.h"

namespace cohort::kernels {

// CudaOps for tensors on the CPU. Its kernels run in the emulator, and LibTorch's flash attention
// is replaced by its definition.
const Ops& EmulatedOps();
// The same, with cuDNN's attention, which is replaced likewise.
const Ops& EmulatedHopperOps();

// While one exists, new CPU tensors start as NaN and end at a page that cannot be touched. So a
// kernel that skips an element gives a wrong result, and one that overruns a tensor crashes.
class GuardedTensors {
 public:
  GuardedTensors();
  ~GuardedTensors();
  GuardedTensors(const GuardedTensors&) = delete;
  GuardedTensors& operator=(const GuardedTensors&) = delete;

 private:
  c10::Allocator* const usual_;
};

}  // namespace cohort::kernels
