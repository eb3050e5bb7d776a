#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/status.pb.h"
#include "runtime/machine/gpus.h"

namespace cohort {

// The GPUs that CUDA sees. A machine that has GPUs on which CUDA cannot start is an input error
// that names the driver's and the runtime's versions: training on its CPU would be no favour.
absl::StatusOr<Gpus> FindGpus();

struct GpuDescription {
  bool is_hopper() const { return architecture / 10 == 9; }

  std::string name;
  int architecture = 0;  // As in 86.
  int64_t memory_bytes = 0;
};

// Needs no context on the card.
GpuDescription DescribeGpu(int index);

// Takes "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one. "cuda" is the usable GPU
// number `local_rank`.
absl::StatusOr<c10::Device> ChooseDevice(const std::string& name, int local_rank = 0);

// Makes `device` the calling thread's, and gives the thread its share of CPU threads.
void UseDevice(c10::Device device);
// The same, with a new stream that runs beside the other threads' work.
void UseDeviceWithOwnStream(c10::Device device);

// Sets how many threads one CPU operation takes.
void SetCpuThreads(int threads);

// Waits for the calling thread's stream alone.
void Synchronize(c10::Device device);

// Lets this process's tensors take at most this much of the GPU.
void LimitGpuMemory(c10::Device device, int64_t bytes);

// What this process's tensors hold of the GPU, and what is free on it.
int64_t GpuBytesForTensors(c10::Device device);

// Returns freed tensors' memory to the system. No thread may be capturing a CUDA graph.
void ReleaseCachedMemory(c10::Device device);

// While a graph is captured, the allocator cannot give cached memory back to get other memory. So
// this does it beforehand, unless `bytes` are left under the limit.
void MakeRoomForCapture(c10::Device device, int64_t bytes);

// Never waits for the device.
v1::MemoryUse MeasureMemory(c10::Device device);

}  // namespace cohort
