#include "runtime/device/device.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>
#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <mutex>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "runtime/base/files.h"
#include "runtime/base/host.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/version.h"

namespace cohort {
namespace {

std::atomic<int64_t> gpu_limit = INT64_MAX;

bool GpusAreHidden() {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr && (*visible == '\0' || *visible == '-');
}

c10::CachingDeviceAllocator::DeviceStats GpuStats(c10::Device device) {
  return c10::cuda::CUDACachingAllocator::getDeviceStats(device.index());
}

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

// Expandable segments let freed tensors merge, whatever their sizes were, which the memory plan
// counts on. Some drivers under WSL2 offer them and then fail, so only a trial tells. Settings of
// the user's own are left as they are.
void ConfigureAllocator(c10::Device gpu) {
  if (!EnvironmentVariable({"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}).empty()) return;
  c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
  at::globalContext().lazyInitDevice(c10::kCUDA);
  const c10::cuda::CUDAGuard guard(gpu);
  const auto allocate = [] { c10::cuda::CUDACachingAllocator::get()->allocate(1); };
  try {
    allocate();
  } catch (const c10::Error& error) {
    c10::CachingAllocator::setAllocatorSettings("expandable_segments:False");
    allocate();
    LogWarning(
        "the GPU's driver has no expandable segments (", error.msg(),
        "), so a job that fills the card may need --gpu-memory-gib to leave some of it free");
  }
}

}  // namespace

absl::StatusOr<Gpus> FindGpus() {
  Gpus gpus;
  ASSIGN_OR_RETURN(gpus.count, CountGpus());
  for (int index = 0; index < gpus.count; ++index) {
    if (DescribeGpu(index).architecture >= kOldestArchitecture) gpus.usable.push_back(index);
  }
  return gpus;
}

GpuDescription DescribeGpu(int index) {
  cudaDeviceProp properties{};
  cudaGetDeviceProperties(&properties, index);
  return {properties.name, 10 * properties.major + properties.minor,
          static_cast<int64_t>(properties.totalGlobalMem)};
}

absl::StatusOr<c10::Device> ChooseDevice(const std::string& name, int local_rank) {
  if (name == "cpu") return c10::Device(c10::kCPU);
  int index = -1;
  absl::string_view number = name;
  if (name != "auto" && name != "cuda" &&
      !(absl::ConsumePrefix(&number, "cuda:") && absl::SimpleAtoi(number, &index) && index >= 0)) {
    return InputError("the device '", name, "' is unknown. Use auto, cpu, cuda or cuda:N.");
  }
  ASSIGN_OR_RETURN(const Gpus gpus, FindGpus());
  if (gpus.count == 0 && name == "auto") return c10::Device(c10::kCPU);
  if (index < 0 && !gpus.usable.empty()) {
    // A launcher that shows each process only its own GPU still counts local ranks up.
    const int turn = gpus.count == 1 ? 0 : local_rank;
    if (turn >= std::ssize(gpus.usable)) {
      return InputError("local rank ", local_rank, " needs a GPU of its own, but CUDA sees ",
                        gpus.usable.size(), " on this machine that Cohort can use");
    }
    index = gpus.usable[turn];
  }
  index = std::max(index, 0);
  if (index >= gpus.count) {
    return InputError("GPU ", index, " was asked for, but CUDA sees ", gpus.count,
                      " on this machine");
  }
  if (const GpuDescription gpu = DescribeGpu(index); gpu.architecture < kOldestArchitecture) {
    return InputError("GPU ", index, " (", gpu.name, ") has compute capability ",
                      gpu.architecture / 10, ".", gpu.architecture % 10,
                      ", but Cohort needs 8.0 or newer");
  }
  const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
  return Catching([&]() -> absl::StatusOr<c10::Device> {
    static std::once_flag once;
    std::call_once(once, ConfigureAllocator, device);
    at::globalContext().lazyInitDevice(c10::kCUDA);
    // Split products must add in float32, or sampler and learner drift apart.
    at::globalContext().setAllowBF16ReductionCuBLAS(false);
    // Whatever TORCH_ALLOW_TF32_CUBLAS_OVERRIDE says, float32 keeps all its bits.
    at::globalContext().setAllowTF32CuBLAS(false);
    at::globalContext().setAllowTF32CuDNN(false);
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
  gpu_limit = bytes;
  const auto total = static_cast<double>(DescribeGpu(device.index()).memory_bytes);
  c10::cuda::CUDACachingAllocator::setMemoryFraction(
      std::min(1.0, static_cast<double>(bytes) / total), device.index());
}

int64_t GpuBytesForTensors(c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  size_t free = 0;
  size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  return static_cast<int64_t>(free) + GpuStats(device).reserved_bytes[0].current;
}

void ReleaseCachedMemory(c10::Device device) {
  if (device.is_cuda()) c10::cuda::CUDACachingAllocator::emptyCache();
  ::malloc_trim(0);
}

void MakeRoomForCapture(c10::Device device, int64_t bytes) {
  if (gpu_limit - GpuStats(device).reserved_bytes[0].current < bytes) ReleaseCachedMemory(device);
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
