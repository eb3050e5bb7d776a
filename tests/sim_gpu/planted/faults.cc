// Preloaded before the simulated GPU, or on a card, this turns Cohort's calls into those that one
// fault in its source would make. PLANTED_FAULT names the fault. The tests must notice each.

#include <cublas_v2.h>
#include <dlfcn.h>
#include <nccl.h>

#include <cstdlib>
#include <cstring>
#include <set>

#include "kernels/cuda/calls.h"

#define NEXT(name) reinterpret_cast<decltype(&name)>(::dlsym(RTLD_NEXT, #name))

namespace {

bool IsPlanted(const char* fault) { return std::strcmp(std::getenv("PLANTED_FAULT"), fault) == 0; }

std::set<const void*>& SampleKernels() {
  static auto* const kernels = new std::set<const void*>;
  return *kernels;
}

}  // namespace

extern "C" {

// The rows of an input that has margins are taken to lie side by side.
cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb,
                            int m, int n, int k, const void* alpha, const void* a,
                            cudaDataType a_type, int lda, const void* b, cudaDataType b_type,
                            int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  if (IsPlanted("leading dimension") && tb == CUBLAS_OP_N) ldb = k;
  using Gemm = cublasStatus_t (*)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int,
                                  int, const void*, const void*, cudaDataType, int, const void*,
                                  cudaDataType, int, const void*, void*, cudaDataType, int,
                                  cublasComputeType_t, cublasGemmAlgo_t);
  return reinterpret_cast<Gemm>(::dlsym(RTLD_NEXT, "cublasGemmEx"))(
      handle, ta, tb, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute,
      algorithm);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return IsPlanted("stream wait") ? cudaSuccess : NEXT(cudaStreamWaitEvent)(stream, event, flags);
}

void __cudaRegisterFunction(void** module, const char* kernel, char* function, const char* name,
                            int limit, void* thread, void* block, void* threads, void* blocks,
                            int* warp) {
  if (std::strstr(name, "cohort") && std::strstr(name, "SampleKernel"))
    SampleKernels().insert(kernel);
  static const auto next = NEXT(__cudaRegisterFunction);
  next(module, kernel, function, name, limit, thread, block, threads, blocks, warp);
}

// The sampler's graph reads the logits of the plain step before its capture.
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  if (IsPlanted("graph pointer") && SampleKernels().contains(kernel)) {
    static const float* last_logits = nullptr;
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    NEXT(cudaStreamIsCapturing)(stream, &status);
    const float*& logits =
        static_cast<cohort::kernels::cuda::SampleCall*>(arguments[0])->logits.data;
    if (status == cudaStreamCaptureStatusActive) logits = last_logits;
    last_logits = logits;
  }
  using Launch = cudaError_t (*)(const void*, dim3, dim3, void**, size_t, cudaStream_t);
  return reinterpret_cast<Launch>(::dlsym(RTLD_NEXT, "cudaLaunchKernel"))(
      kernel, grid, block, arguments, shared_bytes, stream);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t communicator, cudaStream_t stream) {
  if (IsPlanted("all-reduce") && count > 1000) return ncclSuccess;
  return NEXT(ncclAllReduce)(from, to, count, type, operation, communicator, stream);
}

}  // extern "C"
