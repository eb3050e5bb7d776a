// The only file that nvcc compiles. The kernels are in headers because the tests also compile them
// for the CPU, against an emulation of hardware.cuh.

#include "kernels/cuda/all_kernels.cuh"

namespace cohort::kernels::cuda {

void LaunchOnGpu(const KernelCall& call, Stream stream) { RunAny(call, stream); }

}  // namespace cohort::kernels::cuda
