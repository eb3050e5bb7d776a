// Allocations and expandable segments. Without values their addresses stay unmapped, so that host
// code which touches one crashes, as it would beside a card.

#include "tests/sim_gpu/cuda/memory.h"

#include <cuda.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "tests/sim_gpu/cuda/card_memory.h"
#include "tests/sim_gpu/queue.h"

namespace sim_gpu {
namespace {

// Far below the addresses that the host gives out.
constexpr uintptr_t kFirstAddress = uintptr_t{1} << 44, kDeviceRange = uintptr_t{1} << 42;
constexpr uintptr_t kMostDevices = 8, kPage = 2 << 20;

constexpr uintptr_t RoundUp(uintptr_t x, uintptr_t step) { return (x + step - 1) / step * step; }

// Sizes by their first address.
struct Ranges : std::map<uintptr_t, size_t> {
  bool Holds(const void* pointer) const {
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    auto range = upper_bound(address);
    return range != begin() && (--range, address < range->first + range->second);
  }
};

struct Memory {
  Ranges device, pinned;
};

struct Physical {
  int device = 0;
  size_t bytes = 0;
};

// A range ends with a page, and the next page is left out, so that an overrun crashes.
uintptr_t Reserve(size_t bytes) {
  Ranges& ranges = Lasting<Memory>().device;
  const size_t pages = RoundUp(bytes, kPage);
  uintptr_t first = kFirstAddress + CurrentDevice() * kDeviceRange;
  for (auto next = ranges.lower_bound(first);
       next != ranges.end() && next->first < first + pages + kPage; ++next) {
    first = RoundUp(next->first + next->second, kPage) + kPage;
  }
  first += pages - RoundUp(bytes, 16);
  ranges[first] = bytes;
  return first;
}

void Map(uintptr_t address, size_t bytes) {
  if (!HasValues()) return;
  void* const page = reinterpret_cast<void*>(address - address % kPage);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
  if (::mmap(page, RoundUp(bytes, kPage), PROT_READ | PROT_WRITE, flags, -1, 0) != page)
    Fault("the host has no room for the card's memory");
}

void Unmap(uintptr_t address, size_t bytes) {
  ::munmap(reinterpret_cast<void*>(address - address % kPage), RoundUp(bytes, kPage));
}

}  // namespace

int DeviceOf(const void* address) {
  const uintptr_t index = (reinterpret_cast<uintptr_t>(address) - kFirstAddress) / kDeviceRange;
  return index < kMostDevices ? static_cast<int>(index) : -1;
}

bool IsPinned(const void* address) { return Lasting<Memory>().pinned.Holds(address); }

bool RequireOnDevice(const void* address, const std::string& user) {
  if (DeviceOf(address) == CurrentDevice() && Lasting<Memory>().device.Holds(address)) return true;
  Fault(user + " got memory that is not on its device");
  return false;
}

SIM_GPU_IGNORES(cuMemExportToShareableHandle)

extern "C" {

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  const auto lock = Lock();
  *available = FreeBytes(CurrentDevice());
  *total = VisibleCards()[CurrentDevice()].bytes;
  return StickyError();
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  const auto lock = Lock();
  *pointer = nullptr;
  if (const cudaError_t error = CheckNoCapture("cudaMalloc"); error || bytes == 0) return error;
  if (!TakeBytes(CurrentDevice(), bytes)) return LastError() = cudaErrorMemoryAllocation;
  const uintptr_t address = Reserve(bytes);
  Map(address, bytes);
  *pointer = reinterpret_cast<void*>(address);
  if (HasValues()) std::memset(*pointer, 0xFF, std::min(bytes, kMostPoisonedBytes));
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (pointer == nullptr) return cudaSuccess;
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  Ranges& ranges = Lasting<Memory>().device;
  {
    const auto lock = Lock();
    if (const cudaError_t error = CheckNoCapture("cudaFree")) return error;
    if (!ranges.contains(address))
      return Misuse(cudaErrorInvalidValue, "cudaFree of an unknown pointer");
    ReturnBytes(DeviceOf(pointer), ranges[address]);
  }
  OpScope::AfterOp([address, &ranges] {
    WaitForDevice();
    const auto lock = Lock();
    Unmap(address, ranges.extract(address).mapped());
  });
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  const auto lock = Lock();
  Lasting<Memory>().pinned[reinterpret_cast<uintptr_t>(pointer)] = bytes;
  TheCounts().pinned_bytes += static_cast<int64_t>(bytes);
  return CheckNoCapture("pinning memory");
}

cudaError_t cudaHostUnregister(void* pointer) {
  WaitForDevice();
  const auto lock = Lock();
  Lasting<Memory>().pinned.erase(reinterpret_cast<uintptr_t>(pointer));
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  if (::posix_memalign(pointer, 4096, bytes) != 0) return cudaErrorMemoryAllocation;
  if (HasValues()) std::memset(*pointer, 0xFF, bytes);
  return cudaHostRegister(*pointer, bytes, 0);
}

cudaError_t cudaFreeHost(void* pointer) {
  cudaHostUnregister(pointer);
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const auto lock = Lock();
  void* const address = const_cast<void*>(pointer);
  *attributes = {};
  if (DeviceOf(pointer) >= 0) *attributes = {cudaMemoryTypeDevice, DeviceOf(pointer), address};
  if (IsPinned(pointer)) *attributes = {cudaMemoryTypeHost, CurrentDevice(), address, address};
  return cudaSuccess;
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *bytes = kPage;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  const auto lock = Lock();
  *address = Reserve(bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t) {
  const auto lock = Lock();
  Lasting<Memory>().device.erase(address);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* where, unsigned long long) {
  const auto lock = Lock();
  if (!TakeBytes(where->location.id, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<uintptr_t>(new Physical{where->location.id, bytes});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const auto lock = Lock();
  const std::unique_ptr<Physical> physical(reinterpret_cast<Physical*>(handle));
  ReturnBytes(physical->device, physical->bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle,
                  unsigned long long) {
  Map(address, bytes);
  return CUDA_SUCCESS;
}

// Some drivers under WSL2 offer expandable segments, and then fail here.
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return Setting("SEGMENTS") == "0" ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  const auto lock = Lock();
  Unmap(address, bytes);
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace sim_gpu
