// The real cuDNN judges each tensor and operation, which needs no card. Only the steps that do need
// one are replaced: the whole graph, the choice of an engine, and the run.

#include <cudnn.h>
#include <dlfcn.h>

#include "tests/stand_in/machine.h"

#define REAL_CUDNN(name) reinterpret_cast<decltype(&name)>(::dlsym(RTLD_NEXT, #name))

namespace stand_in {
namespace {

constexpr int64_t kWorkspaceBytes = 1 << 20;

struct CudnnHandle {
  cudaStream_t stream = nullptr;
};

std::set<cudnnBackendDescriptor_t>& Replaced() {
  static auto* const descriptors = new std::set<cudnnBackendDescriptor_t>;
  return *descriptors;
}

bool NeedsCard(cudnnBackendDescriptorType_t type) {
  return type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR ||
         type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR || type == CUDNN_BACKEND_ENGINE_DESCRIPTOR ||
         type == CUDNN_BACKEND_ENGINECFG_DESCRIPTOR ||
         type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR ||
         type == CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR;
}

void CheckPointers(const void* const* pointers, int64_t count) {
  // Scalars are passed from the host, so only null is surely wrong.
  for (int64_t i = 0; i < count; ++i) {
    if (pointers[i] == nullptr) Misuse(cudaErrorIllegalAddress, "a cuDNN tensor without memory");
  }
}

}  // namespace

extern "C" {

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = reinterpret_cast<cudnnHandle_t>(new CudnnHandle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  reinterpret_cast<CudnnHandle*>(handle)->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  *stream = reinterpret_cast<CudnnHandle*>(handle)->stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  STAND_IN_LOCK;
  if (!NeedsCard(type)) return REAL_CUDNN(cudnnBackendCreateDescriptor)(type, descriptor);
  *descriptor = reinterpret_cast<cudnnBackendDescriptor_t>(new char);
  Replaced().insert(*descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  STAND_IN_LOCK;
  if (Replaced().erase(descriptor) == 0) {
    return REAL_CUDNN(cudnnBackendDestroyDescriptor)(descriptor);
  }
  delete reinterpret_cast<char*>(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  STAND_IN_LOCK;
  if (Replaced().contains(descriptor)) return CUDNN_STATUS_SUCCESS;
  return REAL_CUDNN(cudnnBackendFinalize)(descriptor);
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  STAND_IN_LOCK;
  if (!Replaced().contains(descriptor)) {
    return REAL_CUDNN(cudnnBackendSetAttribute)(descriptor, name, type, count, values);
  }
  if (name == CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS) {
    CheckPointers(static_cast<const void* const*>(values), count);
  }
  return CUDNN_STATUS_SUCCESS;
}

// There is one engine, without knobs or notes.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted,
                                       int64_t* count, void* values) {
  STAND_IN_LOCK;
  if (!Replaced().contains(descriptor)) {
    return REAL_CUDNN(cudnnBackendGetAttribute)(descriptor, name, type, wanted, count, values);
  }
  const bool is_number = type == CUDNN_TYPE_INT64;
  if (count != nullptr) {
    *count =
        is_number || name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE;
  }
  if (name == CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED) *static_cast<int32_t*>(values) = 0;
  if (is_number && values != nullptr) {
    const bool is_size = name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE ||
                         name == CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE;
    *static_cast<int64_t*>(values) = is_size ? kWorkspaceBytes : 0;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t,
                                  cudnnBackendDescriptor_t) {
  STAND_IN_LOCK;
  if (TheMachine().sticky_error != cudaSuccess) return CUDNN_STATUS_EXECUTION_FAILED;
  ++WorkOf(reinterpret_cast<CudnnHandle*>(handle)->stream).cudnn_calls;
  return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
}  // namespace stand_in
