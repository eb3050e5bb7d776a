// The registration and the launch of kernels.

#include <map>
#include <unordered_map>

#include "tests/sim_gpu/emulator/kernels.h"
#include "tests/sim_gpu/queue.h"

namespace sim_gpu {
namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;
};

struct Function {
  const char* symbol = "an unregistered kernel";
  const Kernel* kernel = nullptr;  // Named at its first use, since LibTorch registers thousands.
};

thread_local Configuration pushed_configuration;

Function& FunctionAt(const void* address) {
  return Lasting<std::unordered_map<const void*, Function>>()[address];
}

const Kernel& KernelOf(const void* address) {
  Function& function = FunctionAt(address);
  if (function.kernel == nullptr) function.kernel = &Kernel::Named(Demangle(function.symbol));
  return *function.kernel;
}

// What cudaFuncSetAttribute has allowed a kernel on the current device.
size_t& SharedBytesAllowed(const void* kernel) {
  auto& allowed = Lasting<std::map<std::pair<const void*, int>, size_t>>();
  return allowed.try_emplace({kernel, CurrentDevice()}, 48 << 10).first->second;
}

bool IsInRange(dim3 grid, dim3 block) {
  const size_t threads = size_t{block.x} * block.y * block.z;
  return threads > 0 && threads <= 1024 && block.z <= 64 && grid.x > 0 && grid.x <= INT32_MAX &&
         grid.y > 0 && grid.y <= 65535 && grid.z > 0 && grid.z <= 65535;
}

cudaError_t LaunchFunction(const void* function, const Configuration& call, void** arguments) {
  const auto lock = Lock();
  const Kernel& kernel = KernelOf(function);
  const auto misuse = [&](cudaError_t error, const char* what) {
    return Misuse(error, what + (": " + kernel.name));
  };
  if (!IsInRange(call.grid, call.block)) {
    return misuse(cudaErrorInvalidConfiguration, "a grid or block out of range");
  }
  if (call.shared_bytes > SharedBytesAllowed(function)) {
    return misuse(cudaErrorInvalidValue, "more shared memory than was asked for");
  }
  if (VisibleCards()[CurrentDevice()].capability < 80) {
    return misuse(cudaErrorNoKernelImageForDevice, "a launch on a card that is too old");
  }
  if (kernel.name.find("cohort::kernels::cuda::") == std::string::npos) {
    OpScope::NoteKernelWithoutSource(kernel);
    return Launch(call.stream, kernel, nullptr);
  }
  const Geometry geometry = {call.grid.x, call.grid.y, call.grid.z, static_cast<int>(call.block.x),
                             call.shared_bytes};
  return Launch(call.stream, kernel, Emulate(call.stream, kernel, geometry, arguments[0]));
}

}  // namespace

SIM_GPU_IGNORES(__cudaRegisterFatBinaryEnd)
SIM_GPU_IGNORES(__cudaUnregisterFatBinary)
SIM_GPU_IGNORES(__cudaRegisterVar)
SIM_GPU_IGNORES(__cudaInitModule)

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, int, void*, void*,
                            void*, void*, int*) {
  const auto lock = Lock();
  FunctionAt(kernel).symbol = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  pushed_configuration = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  *grid = pushed_configuration.grid;
  *block = pushed_configuration.block;
  *shared_bytes = pushed_configuration.shared_bytes;
  *stream = pushed_configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return LaunchFunction(kernel, {grid, block, shared_bytes, stream}, arguments);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return LaunchFunction(kernel, {grid, block, shared_bytes, stream}, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* call, const void* kernel,
                                void** arguments) {
  return LaunchFunction(
      kernel, {call->gridDim, call->blockDim, call->dynamicSmemBytes, call->stream}, arguments);
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  const auto lock = Lock();
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  int most = 0;
  cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, CurrentDevice());
  if (value > most) {
    return Misuse(cudaErrorInvalidValue,
                  "more shared memory than the card has: " + KernelOf(kernel).name);
  }
  SharedBytesAllowed(kernel) = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  // LibTorch has no code for 8.9, so such a card runs that for 8.6. CUB refuses any other answer.
  const int capability = VisibleCards()[CurrentDevice()].capability;
  attributes->ptxVersion = attributes->binaryVersion = capability == 89 ? 86 : capability;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                                   int threads, size_t bytes,
                                                                   unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, bytes);
}

}  // extern "C"
}  // namespace sim_gpu
