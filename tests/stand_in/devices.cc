// What the runtime and the driver say of the cards.

#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <utility>

#include "tests/stand_in/machine.h"

namespace stand_in {
namespace {

constexpr int kDriverVersion = 13000;

bool Exists(int device) { return device >= 0 && device < std::ssize(VisibleCards()); }

CUresult MissingDriverCall() {
  Misuse(cudaErrorNotSupported, "a driver call that the stand-in lacks");
  return CUDA_ERROR_NOT_SUPPORTED;
}

}  // namespace

STAND_IN_IGNORES(cuInit)
STAND_IN_IGNORES(cuCtxSetCurrent)
STAND_IN_IGNORES(cudaDeviceEnablePeerAccess)

extern "C" {

cudaError_t cudaPeekAtLastError() {
  STAND_IN_LOCK;
  return TheMachine().sticky_error != cudaSuccess ? TheMachine().sticky_error : LastError();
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
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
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
  std::snprintf(p.name, sizeof(p.name), "Stand-in %d", card.capability);
  p.pciBusID = card.number + 1;
  p.uuid.bytes[15] = static_cast<char>(p.pciBusID);
  p.major = card.capability / 10;
  p.minor = card.capability % 10;
  p.totalGlobalMem = card.bytes;
  p.multiProcessorCount = card.capability == 90 ? 132 : card.capability == 80 ? 108 : 82;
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
  p.l2CacheSize = 50 << 20;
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

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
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

CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&TheMachine());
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
  *text = "an error of the stand-in";
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace stand_in
