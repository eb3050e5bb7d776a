// Allocations, expandable segments and copies.

#include <cuda.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <random>

#include "tests/stand_in/machine.h"

namespace stand_in {
namespace {

// A copy to the host gives zeros, and a single flag is true. Sampled ids must differ, or every
// group would be flat, so a larger copy into pinned memory gives int64 values from 32 to 95.
void MakeUpValues(void* host, size_t bytes) {
  std::memset(host, bytes == 1, bytes);
  if (bytes <= 16 || TheMachine().pinned_memory.Find(host) == nullptr) return;
  static std::minstd_rand random;
  for (size_t at = 0; at + 8 <= bytes; at += 8) {
    static_cast<char*>(host)[at] = static_cast<char>(32 + random() % 64);
  }
}

cudaError_t Copy(void* to, const void* from, size_t bytes) {
  STAND_IN_LOCK;
  const Machine& machine = TheMachine();
  if (machine.sticky_error != cudaSuccess || machine.device_memory.Find(to) != nullptr) {
    return machine.sticky_error;
  }
  if (machine.device_memory.Find(from) != nullptr) {
    MakeUpValues(to, bytes);
  } else {
    std::memcpy(to, from, bytes);
  }
  return cudaSuccess;
}

}  // namespace

STAND_IN_IGNORES(cudaHostRegister)
STAND_IN_IGNORES(cudaHostUnregister)
STAND_IN_IGNORES(cudaMemcpyToSymbol)
STAND_IN_IGNORES(cudaMemset)
STAND_IN_IGNORES(cudaMemsetAsync)
STAND_IN_IGNORES(cuMemMap)
STAND_IN_IGNORES(cuMemUnmap)
STAND_IN_IGNORES(cuMemSetAccess)
STAND_IN_IGNORES(cuMemAddressFree)
STAND_IN_IGNORES(cuMemExportToShareableHandle)

extern "C" {

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  STAND_IN_LOCK;
  *available = FreeBytes(CurrentDevice());
  *total = VisibleCards()[CurrentDevice()].bytes;
  return TheMachine().sticky_error;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  STAND_IN_LOCK;
  if (const cudaError_t error = CheckNoCapture("cudaMalloc")) return error;
  if (!TakeBytes(CurrentDevice(), bytes)) return LastError() = cudaErrorMemoryAllocation;
  *pointer = ReserveAddresses(bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  STAND_IN_LOCK;
  if (pointer == nullptr) return cudaSuccess;
  if (const cudaError_t error = CheckNoCapture("cudaFree")) return error;
  const Block* const block = TheMachine().device_memory.Find(pointer);
  if (block == nullptr) return Misuse(cudaErrorInvalidValue, "cudaFree of an unknown pointer");
  ReturnBytes(block->device, block->bytes);
  ::munmap(pointer, block->bytes);
  TheMachine().device_memory.Remove(pointer);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  STAND_IN_LOCK;
  if (const cudaError_t error = CheckNoCapture("cudaHostAlloc")) return error;
  if (::posix_memalign(pointer, 4096, bytes) != 0) return cudaErrorMemoryAllocation;
  TheMachine().pinned_memory.Add(*pointer, {bytes, CurrentDevice()});
  TheMachine().pinned_bytes += static_cast<int64_t>(bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  STAND_IN_LOCK;
  TheMachine().pinned_memory.Remove(pointer);
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  STAND_IN_LOCK;
  *attributes = {};
  if (const Block* const block = TheMachine().device_memory.Find(pointer)) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = block->device;
    attributes->devicePointer = const_cast<void*>(pointer);
  } else if (TheMachine().pinned_memory.Find(pointer) != nullptr) {
    attributes->type = cudaMemoryTypeHost;
    attributes->hostPointer = attributes->devicePointer = const_cast<void*>(pointer);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  if (const cudaError_t error = CheckNoCapture("cudaMemcpy")) return error;
  return Copy(to, from, bytes);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  return Copy(to, from, bytes);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t) {
  return Copy(to, from, bytes);
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *bytes = 2 << 20;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  STAND_IN_LOCK;
  *pointer = reinterpret_cast<CUdeviceptr>(ReserveAddresses(bytes));
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* where, unsigned long long) {
  STAND_IN_LOCK;
  if (!TakeBytes(where->location.id, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<uintptr_t>(new Block{bytes, where->location.id});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  STAND_IN_LOCK;
  const Block* const block = reinterpret_cast<Block*>(handle);
  ReturnBytes(block->device, block->bytes);
  delete block;
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace stand_in
