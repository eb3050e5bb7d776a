// The CUDA kernels' own source, compiled for the CPU.

#include "tests/kernels/emulator/hardware.h"
// The kernels need the above.
#include "kernels/cuda/all_kernels.cuh"

namespace cohort::kernels::cuda {

void LaunchOnCpu(const KernelCall& call) { RunAny(call, nullptr); }

}  // namespace cohort::kernels::cuda
