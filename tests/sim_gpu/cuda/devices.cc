// What the runtime and the driver say of the cards.

#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <map>

#include "tests/sim_gpu/effort/effort.h"
#include "tests/sim_gpu/machine.h"

namespace sim_gpu {
namespace {

constexpr int kDriverVersion = 13000;

bool Exists(int device) { return device >= 0 && device < std::ssize(VisibleCards()); }

CUresult MissingDriverCall() {
  Misuse(cudaErrorNotSupported, "not simulated: a driver call");
  return CUDA_ERROR_NOT_SUPPORTED;
}

// Only a process that has LibTorch and asks for a card gets the part that needs LibTorch.
void LoadAtenOps() {
  if (!HasValues() && !CountsEffort()) return;
  if (::dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) == nullptr) return;
  static std::once_flag once;
  std::call_once(once, [] {
    if (::dlopen(BesideLibrary("libsim_aten.so").c_str(), RTLD_NOW) == nullptr) Fault(::dlerror());
  });
}

int Multiprocessors(const Card& card) {
  if (const std::string count = Setting("MULTIPROCESSORS"); !count.empty()) return std::stoi(count);
  return card.capability == 90 ? 132 : card.capability == 80 ? 108 : 82;
}

}  // namespace

SIM_GPU_IGNORES(cuTensorMapEncodeTiled)
SIM_GPU_IGNORES(cuCtxSetCurrent)
SIM_GPU_IGNORES(cudaDeviceEnablePeerAccess)

extern "C" {

cudaError_t cudaPeekAtLastError() {
  return StickyError() != cudaSuccess ? StickyError() : LastError();
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  LastError() = cudaSuccess;
  return error;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = kDriverVersion;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(VisibleCards().size());
  if (*count == 0) return cudaErrorNoDevice;
  LoadAtenOps();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = CurrentDevice();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!Exists(device)) return Misuse(cudaErrorInvalidDevice, "cudaSetDevice on a missing card");
  CurrentDevice() = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!Exists(device)) return LastError() = cudaErrorInvalidDevice;
  const Card& card = VisibleCards()[device];
  cudaDeviceProp& p = *properties = {};
  std::snprintf(p.name, sizeof(p.name), "Simulated %d", card.capability);
  p.pciBusID = card.number + 1;
  p.uuid.bytes[15] = static_cast<char>(p.pciBusID);
  p.major = card.capability / 10;
  p.minor = card.capability % 10;
  p.totalGlobalMem = card.bytes;
  p.multiProcessorCount = Multiprocessors(card);
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = (card.capability == 90 ? 227 : card.capability == 80 ? 163 : 99) << 10;
  p.sharedMemPerMultiprocessor = p.sharedMemPerBlockOptin + 1024;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.l2CacheSize = (card.capability == 90 ? 50 : card.capability == 80 ? 40 : 6) << 20;
  p.unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp p;
  if (const cudaError_t error = cudaGetDeviceProperties(&p, device)) return error;
  const std::map<cudaDeviceAttr, size_t> known = {
      {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
      {cudaDevAttrComputeCapabilityMajor, p.major},
      {cudaDevAttrComputeCapabilityMinor, p.minor},
      {cudaDevAttrMaxSharedMemoryPerBlock, p.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor},
      {cudaDevAttrMaxGridDimX, p.maxGridSize[0]},
      {cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor},
      {cudaDevAttrL2CacheSize, p.l2CacheSize},
      {cudaDevAttrWarpSize, p.warpSize}};
  *value = known.contains(attribute) ? static_cast<int>(known.at(attribute)) : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  std::snprintf(id, size, "0000:%02x:00.0", VisibleCards()[device].number + 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = ::dlsym(::dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(MissingDriverCall);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuDriverGetVersion(int* version) {
  *version = kDriverVersion;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&CurrentDevice());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int number) {
  *device = number;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return static_cast<CUresult>(
      cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), device));
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "an error of the simulated driver";
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace sim_gpu
