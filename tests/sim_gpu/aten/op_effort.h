#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <cuda_runtime_api.h>

namespace sim_gpu {

// For an op that launched one of LibTorch's kernels itself. The caller holds the lock.
void AddOpEffort(cudaStream_t stream, const c10::FunctionSchema& schema,
                 c10::ArrayRef<c10::IValue> arguments, c10::ArrayRef<c10::IValue> results);

}  // namespace sim_gpu
