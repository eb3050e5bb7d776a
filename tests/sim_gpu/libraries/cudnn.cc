// The real cuDNN judges each graph, chooses its engine and compiles its plan, given a description
// of the card in place of a handle. Only the run is simulated.

#include <cuda.h>
#include <dlfcn.h>

#include <cstring>
#include <sstream>

#include "tests/sim_gpu/libraries/cudnn_graph.h"
#include "tests/sim_gpu/queue.h"

#define REAL_CUDNN(name) reinterpret_cast<decltype(&name)>(::dlsym(RTLD_NEXT, #name))

namespace sim_gpu {
namespace {

// A plan is for the graph that its thread finished last.
thread_local std::shared_ptr<const CudnnNode> last_graph;
// cuDNN's own calls of these functions go straight on.
thread_local bool is_in_cudnn = false;

template <typename Function, typename... Arguments>
cudnnStatus_t CallCudnn(Function function, Arguments... arguments) {
  const bool was_in_cudnn = std::exchange(is_in_cudnn, true);
  const cudnnStatus_t status = function(arguments...);
  is_in_cudnn = was_in_cudnn;
  return status;
}

auto& Nodes() { return Lasting<std::map<cudnnBackendDescriptor_t, std::shared_ptr<CudnnNode>>>(); }

// Null for a descriptor that cuDNN made itself.
std::shared_ptr<CudnnNode> NodeOf(cudnnBackendDescriptor_t descriptor) {
  const auto lock = Lock();
  return Nodes().contains(descriptor) ? Nodes().at(descriptor) : nullptr;
}

std::string DescribeCard() {
  cudaDeviceProp card;
  cudaGetDeviceProperties(&card, CurrentDevice());
  const std::pair<const char*, size_t> numbers[] = {
      {"cudnnVersion", CUDNN_VERSION},
      {"schemaVersion", 4},
      {"deviceVer", 100 * card.major + 10 * card.minor},
      {"driverVer", CUDA_VERSION},
      {"multiProcessorCount", card.multiProcessorCount},
      {"warpSize", card.warpSize},
      {"regsPerBlock", card.regsPerBlock},
      {"maxRegistersPerSM", card.regsPerMultiprocessor},
      {"maxSharedMemoryPerBlock", card.sharedMemPerBlock},
      {"maxSharedMemoryPerBlockOptin", card.sharedMemPerBlockOptin},
      {"reservedSharedMemoryPerBlock", 1024},
      {"maxCtasPerSM", card.maxBlocksPerMultiProcessor},
      {"maxThreadsPerBlock", card.maxThreadsPerBlock},
      {"maxThreadsPerSM", card.maxThreadsPerMultiProcessor},
      {"totalGlobalMem", card.totalGlobalMem},
      {"l2CacheSize", card.l2CacheSize},
      {"smClockRateKHz", 1980000},
      {"memClockRateKHz", 2619000},
      {"supportCoopLaunch", 1},
      {"isTccDriver", 0},
      {"pciDeviceId", 0},
      {"cudaDeviceId", 0}};
  std::ostringstream json;
  json << R"({"maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64], )";
  for (const auto& [name, value] : numbers) json << '"' << name << "\": " << value << ", ";
  json << R"("deviceName": ")" << card.name << "\"}";
  return json.str();
}

void SetCard(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name) {
  static const cudnnBackendDescriptor_t card = [] {
    const std::string json = DescribeCard();
    cudnnBackendDescriptor_t made = nullptr;
    cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &made);
    cudnnBackendSetAttribute(made, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                             std::ssize(json) + 1, json.c_str());
    if (cudnnBackendFinalize(made) != CUDNN_STATUS_SUCCESS) Fault("cuDNN refuses the card");
    return made;
  }();
  cudnnBackendSetAttribute(descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &card);
}

size_t BytesOf(cudnnBackendAttributeType_t type) {
  if (type == CUDNN_TYPE_BOOLEAN || type == CUDNN_TYPE_CHAR) return 1;
  return type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE || type == CUDNN_TYPE_VOID_PTR ? 8
                                                                                              : 4;
}

int Succeed() { return 0; }

}  // namespace

// cuDNN looks these up, and needs none of them to make a plan.
SIM_GPU_IGNORES(cuCtxGetLimit)
SIM_GPU_IGNORES(cuCtxPopCurrent)
SIM_GPU_IGNORES(cuCtxPushCurrent)
SIM_GPU_IGNORES(cuDeviceGetCount)
SIM_GPU_IGNORES(cuGetErrorName)
SIM_GPU_IGNORES(cuKernelGetAttribute)
SIM_GPU_IGNORES(cuKernelSetAttribute)
SIM_GPU_IGNORES(cuLaunchCooperativeKernel)
SIM_GPU_IGNORES(cuLaunchKernel)
SIM_GPU_IGNORES(cuLaunchKernelEx)
SIM_GPU_IGNORES(cuLibraryLoadData)
SIM_GPU_IGNORES(cuLibraryLoadFromFile)
SIM_GPU_IGNORES(cuLibraryUnload)
SIM_GPU_IGNORES(cuLinkAddData)
SIM_GPU_IGNORES(cuLinkComplete)
SIM_GPU_IGNORES(cuLinkCreate)
SIM_GPU_IGNORES(cuLinkDestroy)
SIM_GPU_IGNORES(cuOccupancyMaxPotentialClusterSize)
SIM_GPU_IGNORES(cuStreamGetCtx)

extern "C" {

// Only NVRTC, and the CUDA runtime that is linked into cuDNN, come here. They are to find no card.
CUresult cuInit(unsigned) { return CUDA_ERROR_NO_DEVICE; }

CUresult cuGetProcAddress_v2(const char* name, void** function, int, cuuint64_t,
                             CUdriverProcAddressQueryResult* result) {
  const std::map<std::string, void*> known = {
      {"cuInit", reinterpret_cast<void*>(cuInit)},
      {"cuDriverGetVersion", reinterpret_cast<void*>(cuDriverGetVersion)},
      {"cuGetProcAddress", reinterpret_cast<void*>(cuGetProcAddress_v2)}};
  *function = known.contains(name) ? known.at(name) : reinterpret_cast<void*>(Succeed);
  if (result != nullptr) *result = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary, const char*) {
  *kernel = reinterpret_cast<CUkernel>(&Nodes());
  return CUDA_SUCCESS;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = reinterpret_cast<cudnnHandle_t>(new cudaStream_t{});
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  *reinterpret_cast<cudaStream_t*>(handle) = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  *stream = *reinterpret_cast<cudaStream_t*>(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  const cudnnStatus_t status =
      CallCudnn(REAL_CUDNN(cudnnBackendCreateDescriptor), type, descriptor);
  const auto lock = Lock();
  if (!is_in_cudnn) Nodes()[*descriptor] = std::make_shared<CudnnNode>(type);
  return status;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  (Lock(), Nodes().erase(descriptor));
  return CallCudnn(REAL_CUDNN(cudnnBackendDestroyDescriptor), descriptor);
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  if (const auto node = is_in_cudnn ? nullptr : NodeOf(descriptor)) {
    if (type == CUDNN_TYPE_HANDLE) return CUDNN_STATUS_SUCCESS;
    node->children.erase(name);
    node->values.erase(name);
    for (int64_t i = 0; i < count; ++i) {
      if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
        node->children[name].push_back(
            NodeOf(static_cast<const cudnnBackendDescriptor_t*>(values)[i]));
      } else {
        std::memcpy(&node->values[name].emplace_back(),
                    static_cast<const char*>(values) + i * BytesOf(type), BytesOf(type));
      }
    }
  }
  return CallCudnn(REAL_CUDNN(cudnnBackendSetAttribute), descriptor, name, type, count, values);
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  if (const auto node = is_in_cudnn ? nullptr : NodeOf(descriptor)) {
    if (node->type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) last_graph = node;
    if (node->type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
      SetCard(descriptor, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
    if (node->type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
      node->children[CUDNN_ATTR_ENGINE_OPERATION_GRAPH] = {last_graph};
  }
  return CallCudnn(REAL_CUDNN(cudnnBackendFinalize), descriptor);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t pack) {
  static const Kernel& kernel = Kernel::Named("cuDNN");
  const auto lock = Lock();
  try {
    const auto graph = NodeOf(plan)->children.at(CUDNN_ATTR_ENGINE_OPERATION_GRAPH)[0];
    cudaStream_t stream = *reinterpret_cast<cudaStream_t*>(handle);
    Launch(stream, kernel, InterpretCudnn(graph, *NodeOf(pack)));
    AddEffort(stream, "attention", [&] { return Effort{CudnnFlops(*graph, *NodeOf(pack))}; });
  } catch (const std::exception& error) {
    Fault(kernel.name + ": " + error.what());
  }
  return StickyError() == cudaSuccess ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}

}  // extern "C"
}  // namespace sim_gpu
