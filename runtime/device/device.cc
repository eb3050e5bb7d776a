#include "runtime/device/device.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>
#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "runtime/base/files.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"
#include "runtime/base/version.h"

namespace cohort {
namespace {

constexpr int64_t kGpuReserve = int64_t{3} << 29;

std::atomic<int64_t> gpu_limit = INT64_MAX;

bool GpusAreHidden() {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr && (*visible == '\0' || *visible == '-');
}

c10::CachingDeviceAllocator::DeviceStats GpuStats(c10::Device device) {
  return c10::cuda::CUDACachingAllocator::getDeviceStats(device.index());
}

}  // namespace

absl::StatusOr<int> CountGpus() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess) return count;
  cudaGetLastError();
  std::error_code ignored;
  if (!fs::exists("/dev/nvidiactl", ignored) || GpusAreHidden()) return 0;
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return InputError(
      "this machine has NVIDIA GPUs, but CUDA cannot start: ", cudaGetErrorString(error),
      ". The driver supports CUDA ", CudaName(driver), " and the runtime is CUDA ",
      CudaName(CUDART_VERSION),
      ", which needs driver 580 or newer. Run `cohort doctor`, or pass --device cpu.");
}

absl::StatusOr<c10::Device> ChooseDevice(const std::string& name, int local_rank) {
  if (name == "cpu") return c10::Device(c10::kCPU);
  int index = -1;
  absl::string_view number = name;
  if (name != "auto" && name != "cuda" &&
      !(absl::ConsumePrefix(&number, "cuda:") && absl::SimpleAtoi(number, &index) && index >= 0)) {
    return InputError("the device '", name, "' is unknown. Use auto, cpu, cuda or cuda:N.");
  }
  ASSIGN_OR_RETURN(const int count, CountGpus());
  if (count == 0 && name == "auto") return c10::Device(c10::kCPU);
  // A launcher that shows each process only its own GPU still counts local ranks up.
  if (index < 0) index = count == 1 ? 0 : local_rank;
  if (index >= count) {
    return InputError("GPU ", index, " was asked for, but CUDA sees ", count, " on this machine");
  }
  const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
  cudaDeviceProp properties{};
  cudaGetDeviceProperties(&properties, index);
  if (properties.major < 8) {
    return InputError("GPU ", index, " (", properties.name, ") has compute capability ",
                      properties.major, ".", properties.minor, ", but Cohort needs 8.0 or newer");
  }
  return Catching([&]() -> absl::StatusOr<c10::Device> {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    // Split products must add in float32, or sampler and learner drift apart.
    at::globalContext().setAllowBF16ReductionCuBLAS(false);
    UseDevice(device);
    return device;
  });
}

void UseDevice(c10::Device device) {
  at::init_num_threads();
  if (device.is_cuda()) c10::cuda::set_device(device.index());
}

void UseDeviceWithOwnStream(c10::Device device) {
  UseDevice(device);
  if (!device.is_cuda()) return;
  // One for the process's life: cached memory is tied to the stream that allocated it.
  static const c10::cuda::CUDAStream stream =
      c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index());
  c10::cuda::setCurrentCUDAStream(stream);
}

void SetCpuThreads(int threads) {
  at::set_num_threads(threads);
  // By default each large tensor is mapped and unmapped, and so faults in every page afresh.
  ::mallopt(M_MMAP_THRESHOLD, 32 << 20);
  ::mallopt(M_TRIM_THRESHOLD, 1 << 30);
}

void Synchronize(c10::Device device) {
  if (device.is_cuda()) c10::cuda::getCurrentCUDAStream(device.index()).synchronize();
}

void LimitGpuMemory(c10::Device device, int64_t bytes) {
  if (!device.is_cuda()) return;
  gpu_limit = bytes;
  c10::cuda::CUDACachingAllocator::setMemoryFraction(
      std::min(1.0, static_cast<double>(bytes) / static_cast<double>(TotalMemory(device))),
      device.index());
}

int64_t TotalMemory(c10::Device device) {
  if (!device.is_cuda()) return ReadHostLimits().memory_bytes;
  cudaDeviceProp properties{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device.index()));
  return static_cast<int64_t>(properties.totalGlobalMem);
}

int64_t AvailableMemory(c10::Device device) {
  if (!device.is_cuda()) return ReadHostLimits().available_memory_bytes;
  const c10::cuda::CUDAGuard guard(device);
  size_t free = 0;
  size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  const auto stats = GpuStats(device);
  const int64_t reach =
      std::min(static_cast<int64_t>(free) + stats.reserved_bytes[0].current, gpu_limit.load());
  return reach - stats.allocated_bytes[0].current - kGpuReserve;
}

void ReleaseCachedMemory(c10::Device device) {
  if (device.is_cuda()) c10::cuda::CUDACachingAllocator::emptyCache();
  ::malloc_trim(0);
}

void MakeRoomForCapture(c10::Device device) {
  const auto stats = GpuStats(device);
  const int64_t cached = stats.reserved_bytes[0].current - stats.allocated_bytes[0].current;
  const int64_t untouched = AvailableMemory(device) + kGpuReserve - cached;
  if (untouched < kGpuReserve / 2) ReleaseCachedMemory(device);
}

v1::MemoryUse MeasureMemory(c10::Device device) {
  v1::MemoryUse use;
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  use.set_host_bytes(resident * ::getpagesize());
  if (device.is_cuda()) {
    const auto reserved = GpuStats(device).reserved_bytes[0];
    use.set_gpu_bytes(reserved.current);
    use.set_gpu_peak_bytes(reserved.peak);
  }
  return use;
}

}  // namespace cohort
