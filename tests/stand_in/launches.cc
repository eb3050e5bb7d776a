// Kernel launches. With STAND_IN_FAULT set, the first kernel whose name holds that text spoils the
// context, as an illegal address does.

#include <cstdlib>
#include <cstring>

#include "tests/stand_in/machine.h"

namespace stand_in {
namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;
};

thread_local Configuration pushed_configuration;

// What cudaFuncSetAttribute has allowed a kernel on the current device.
size_t& SharedBytesAllowed(const void* kernel) {
  static auto* const allowed = new std::map<std::pair<const void*, int>, size_t>;
  return allowed->try_emplace({kernel, CurrentDevice()}, 48 << 10).first->second;
}

bool IsInRange(dim3 grid, dim3 block) {
  const size_t threads = size_t{block.x} * block.y * block.z;
  return threads > 0 && threads <= 1024 && block.z <= 64 && grid.x > 0 && grid.x <= INT32_MAX &&
         grid.y > 0 && grid.y <= 65535 && grid.z > 0 && grid.z <= 65535;
}

cudaError_t Launch(const void* kernel, const Configuration& call) {
  STAND_IN_LOCK;
  Machine& machine = TheMachine();
  const auto misuse = [&](cudaError_t error, const char* what) {
    return Misuse(error, what + (": " + KernelName(kernel)));
  };
  if (!IsInRange(call.grid, call.block)) {
    return misuse(cudaErrorInvalidConfiguration, "a grid or block out of range");
  }
  if (call.shared_bytes > SharedBytesAllowed(kernel)) {
    return misuse(cudaErrorInvalidValue, "more shared memory than was asked for");
  }
  if (StreamOf(call.stream).device != CurrentDevice()) {
    return misuse(cudaErrorInvalidResourceHandle, "a stream of another device");
  }
  if (VisibleCards()[CurrentDevice()].capability < 80) {
    return misuse(cudaErrorNoKernelImageForDevice, "a launch on a card that is too old");
  }
  static const char* const faulty = std::getenv("STAND_IN_FAULT");
  if (faulty != nullptr && KernelName(kernel).find(faulty) != std::string::npos) {
    machine.sticky_error = cudaErrorIllegalAddress;
  }
  ++WorkOf(call.stream).kernels[kernel];
  return machine.sticky_error;
}

}  // namespace

STAND_IN_IGNORES(__cudaRegisterFatBinaryEnd)
STAND_IN_IGNORES(__cudaUnregisterFatBinary)
STAND_IN_IGNORES(__cudaRegisterVar)
STAND_IN_IGNORES(__cudaInitModule)

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, int, void*, void*,
                            void*, void*, int*) {
  STAND_IN_LOCK;
  TheMachine().kernel_names[kernel] = name;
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

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**,
                               size_t shared_bytes, cudaStream_t stream) {
  return Launch(kernel, {grid, block, shared_bytes, stream});
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared_bytes,
                             cudaStream_t stream) {
  return Launch(kernel, {grid, block, shared_bytes, stream});
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* call, const void* kernel, void**) {
  return Launch(kernel, {call->gridDim, call->blockDim, call->dynamicSmemBytes, call->stream});
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  STAND_IN_LOCK;
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  int most = 0;
  cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, CurrentDevice());
  if (value > most) {
    return Misuse(cudaErrorInvalidValue,
                  "more shared memory than the card has: " + KernelName(kernel));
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
}  // namespace stand_in
