// The calls of cuBLAS and cuBLASLt that LibTorch makes.

#include <cublas_v2.h>

#include <cstring>
#include <map>

#include "tests/sim_gpu/libraries/product.h"
#include "tests/sim_gpu/queue.h"

namespace sim_gpu {
namespace {

struct BlasHandle {
  static BlasHandle& Of(cublasHandle_t handle) { return *reinterpret_cast<BlasHandle*>(handle); }

  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  cublasPointerMode_t pointers = CUBLAS_POINTER_MODE_HOST;
};

// Any descriptor of cuBLASLt.
struct LtDescriptor {
  static LtDescriptor& Of(void* handle) { return *static_cast<LtDescriptor*>(handle); }

  int64_t Get(int attribute, int64_t fallback = 0) const {
    return values.contains(attribute) ? values.at(attribute) : fallback;
  }

  cublasStatus_t Set(int attribute, const void* value, size_t bytes) {
    std::memcpy(&(values[attribute] = 0), value, std::min(bytes, sizeof(int64_t)));
    return CUBLAS_STATUS_SUCCESS;
  }

  Matrix MatrixAt(const void* data) const {
    if (Get(CUBLASLT_MATRIX_LAYOUT_ORDER) != CUBLASLT_ORDER_COL)
      Fault("not simulated: a row-major layout");
    return {data, static_cast<cudaDataType>(Get(CUBLASLT_MATRIX_LAYOUT_TYPE)),
            Get(CUBLASLT_MATRIX_LAYOUT_LD), Get(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)};
  }

  std::map<int, int64_t> values;
};

int LeaveToTwin(cublasHandle_t handle) {
  static const Kernel& kernel = Kernel::Named("cuBLAS");
  const auto lock = Lock();
  OpScope::NoteKernelWithoutSource(kernel);
  return Launch(BlasHandle::Of(handle).stream, kernel, nullptr);
}

}  // namespace

SIM_GPU_IGNORES(cublasDestroy_v2)
SIM_GPU_IGNORES(cublasSetWorkspace_v2)
SIM_GPU_IGNORES(cublasLtMatmulPreferenceCreate)
SIM_GPU_IGNORES(cublasLtMatmulPreferenceDestroy)
SIM_GPU_IGNORES(cublasLtMatmulPreferenceSetAttribute)

// A call whose whole ATen op is computed by its twin.
#define SIM_GPU_LEAVES_TO_TWIN(name)                           \
  extern "C" int ByTwin_##name(cublasHandle_t) __asm__(#name); \
  int ByTwin_##name(cublasHandle_t handle) { return LeaveToTwin(handle); }

SIM_GPU_LEAVES_TO_TWIN(cublasSgemv_v2)
SIM_GPU_LEAVES_TO_TWIN(cublasSdot_v2)
SIM_GPU_LEAVES_TO_TWIN(cublasDotEx)
SIM_GPU_LEAVES_TO_TWIN(cublasDgemm_v2)
SIM_GPU_LEAVES_TO_TWIN(cublasDgemmStridedBatched)

extern "C" {

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  const auto lock = Lock();
  if (CheckNoCapture("cublasCreate") != cudaSuccess) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = reinterpret_cast<cublasHandle_t>(new BlasHandle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return cublasCreate_v2(reinterpret_cast<cublasHandle_t*>(handle));
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  BlasHandle::Of(handle).stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* mode) {
  *mode = BlasHandle::Of(handle).math;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  BlasHandle::Of(handle).math = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t* mode) {
  *mode = BlasHandle::Of(handle).pointers;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t mode) {
  BlasHandle::Of(handle).pointers = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t ta,
                                          cublasOperation_t tb, int m, int n, int k,
                                          const void* alpha, const void* a, cudaDataType a_type,
                                          int lda, long long a_stride, const void* b,
                                          cudaDataType b_type, int ldb, long long b_stride,
                                          const void* beta, void* c, cudaDataType c_type, int ldc,
                                          long long c_stride, int batches,
                                          cublasComputeType_t compute, cublasGemmAlgo_t) {
  const BlasHandle& blas = BlasHandle::Of(handle);
  const Matrix out = {c, c_type, ldc, c_stride};
  const Product product = {.transposes_a = ta != CUBLAS_OP_N,
                           .transposes_b = tb != CUBLAS_OP_N,
                           .m = m,
                           .n = n,
                           .k = k,
                           .batches = batches,
                           .alpha = alpha,
                           .beta = beta,
                           .a = {a, a_type, lda, a_stride},
                           .b = {b, b_type, ldb, b_stride},
                           .c = out,
                           .d = out,
                           .in_tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32 ||
                                      blas.math == CUBLAS_TF32_TENSOR_OP_MATH};
  return product.Queue(blas.stream);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb,
                            int m, int n, int k, const void* alpha, const void* a,
                            cudaDataType a_type, int lda, const void* b, cudaDataType b_type,
                            int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx(handle, ta, tb, m, n, k, alpha, a, a_type, lda, 0, b, b_type,
                                    ldb, 0, beta, c, c_type, ldc, 0, 1, compute, algorithm);
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t ta,
                                         cublasOperation_t tb, int m, int n, int k,
                                         const float* alpha, const float* a, int lda,
                                         long long a_stride, const float* b, int ldb,
                                         long long b_stride, const float* beta, float* c, int ldc,
                                         long long c_stride, int batches) {
  return cublasGemmStridedBatchedEx(handle, ta, tb, m, n, k, alpha, a, CUDA_R_32F, lda, a_stride, b,
                                    CUDA_R_32F, ldb, b_stride, beta, c, CUDA_R_32F, ldc, c_stride,
                                    batches, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

cublasStatus_t cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb,
                              int m, int n, int k, const float* alpha, const float* a, int lda,
                              const float* b, int ldb, const float* beta, float* c, int ldc) {
  return cublasSgemmStridedBatched(handle, ta, tb, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c,
                                   ldc, 0, 1);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t compute,
                                        cudaDataType) {
  *handle = reinterpret_cast<cublasLtMatmulDesc_t>(
      new LtDescriptor{{{CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, compute}}});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  *handle = reinterpret_cast<cublasLtMatrixLayout_t>(
      new LtDescriptor{{{CUBLASLT_MATRIX_LAYOUT_TYPE, type},
                        {CUBLASLT_MATRIX_LAYOUT_ROWS, rows},
                        {CUBLASLT_MATRIX_LAYOUT_COLS, columns},
                        {CUBLASLT_MATRIX_LAYOUT_LD, leading}}});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  return LtDescriptor::Of(handle).Set(attribute, value, bytes);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t bytes) {
  return LtDescriptor::Of(handle).Set(attribute, value, bytes);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) {
  delete &LtDescriptor::Of(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
  delete &LtDescriptor::Of(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t* found, int* count) {
  *found = {};
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t handle, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t*, void*,
                              size_t, cudaStream_t stream) {
  const LtDescriptor& call = LtDescriptor::Of(handle);
  const LtDescriptor &left = LtDescriptor::Of(a_layout), &out = LtDescriptor::Of(d_layout);
  const bool transposes_a = call.Get(CUBLASLT_MATMUL_DESC_TRANSA) != CUBLAS_OP_N;
  const Product product = {
      .transposes_a = transposes_a,
      .transposes_b = call.Get(CUBLASLT_MATMUL_DESC_TRANSB) != CUBLAS_OP_N,
      .m = out.Get(CUBLASLT_MATRIX_LAYOUT_ROWS),
      .n = out.Get(CUBLASLT_MATRIX_LAYOUT_COLS),
      .k = left.Get(transposes_a ? CUBLASLT_MATRIX_LAYOUT_ROWS : CUBLASLT_MATRIX_LAYOUT_COLS),
      .batches = out.Get(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1),
      .alpha = alpha,
      .beta = beta,
      .a = left.MatrixAt(a),
      .b = LtDescriptor::Of(b_layout).MatrixAt(b),
      .c = LtDescriptor::Of(c_layout).MatrixAt(c),
      .d = out.MatrixAt(d),
      .in_tf32 = call.Get(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE) == CUBLAS_COMPUTE_32F_FAST_TF32,
      .epilogue = static_cast<uint32_t>(call.Get(CUBLASLT_MATMUL_DESC_EPILOGUE)),
      .bias = reinterpret_cast<void*>(call.Get(CUBLASLT_MATMUL_DESC_BIAS_POINTER))};
  return product.Queue(stream);
}

}  // extern "C"
}  // namespace sim_gpu
