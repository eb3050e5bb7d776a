// Matrix products. Their operands must lie on the current device.

#include <cublasLt.h>
#include <cublas_v2.h>

#include "tests/stand_in/machine.h"

namespace stand_in {
namespace {

struct BlasHandle {
  cudaStream_t stream = nullptr;
};

struct MatrixLayout {
  double rows = 0, columns = 0;
  int batch = 1;
};

cublasStatus_t Multiply(cudaStream_t stream, double terms,
                        std::initializer_list<const void*> operands) {
  STAND_IN_LOCK;
  if (TheMachine().sticky_error != cudaSuccess) return CUBLAS_STATUS_EXECUTION_FAILED;
  for (const void* operand : operands) {
    const Block* const block = TheMachine().device_memory.Find(operand);
    if (terms == 0 || (block != nullptr && block->device == CurrentDevice())) continue;
    Misuse(cudaErrorIllegalAddress, "a matrix product's operand is not on the current device");
    return CUBLAS_STATUS_EXECUTION_FAILED;
  }
  Work& work = WorkOf(stream);
  ++work.products;
  work.product_flops += 2 * terms;
  return CUBLAS_STATUS_SUCCESS;
}

// The arguments that all of cuBLAS's classic products share.
struct Gemm {
  cublasHandle_t handle;
  cublasOperation_t a_operation, b_operation;
  int m, n, k;
  const void* a;
  int a_stride;
  const void* b;
  int b_stride;
  const void* c;
  int c_stride;

  cublasStatus_t Run(int batch = 1) const {
    if (a_stride < (a_operation == CUBLAS_OP_N ? m : k) ||
        b_stride < (b_operation == CUBLAS_OP_N ? k : n) || c_stride < m) {
      Misuse(cudaErrorInvalidValue, "a matrix product's leading dimension is too small");
      return CUBLAS_STATUS_INVALID_VALUE;
    }
    return Multiply(reinterpret_cast<BlasHandle*>(handle)->stream, 1.0 * m * n * k * batch,
                    {a, b, c});
  }
};

}  // namespace

STAND_IN_IGNORES(cublasDestroy_v2)
STAND_IN_IGNORES(cublasSetMathMode)
STAND_IN_IGNORES(cublasSetPointerMode_v2)
STAND_IN_IGNORES(cublasSetWorkspace_v2)
STAND_IN_IGNORES(cublasSdot_v2)
STAND_IN_IGNORES(cublasDotEx)
STAND_IN_IGNORES(cublasSgemv_v2)
STAND_IN_IGNORES(cublasLtMatmulDescCreate)
STAND_IN_IGNORES(cublasLtMatmulDescDestroy)
STAND_IN_IGNORES(cublasLtMatmulDescSetAttribute)
STAND_IN_IGNORES(cublasLtMatmulPreferenceCreate)
STAND_IN_IGNORES(cublasLtMatmulPreferenceDestroy)
STAND_IN_IGNORES(cublasLtMatmulPreferenceSetAttribute)

extern "C" {

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  if (CheckNoCapture("cublasCreate") != cudaSuccess) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = reinterpret_cast<cublasHandle_t>(new BlasHandle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return cublasCreate_v2(reinterpret_cast<cublasHandle_t*>(handle));
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  reinterpret_cast<BlasHandle*>(handle)->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t, cublasMath_t* mode) {
  *mode = CUBLAS_DEFAULT_MATH;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetPointerMode_v2(cublasHandle_t, cublasPointerMode_t* mode) {
  *mode = CUBLAS_POINTER_MODE_HOST;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb,
                            int m, int n, int k, const void*, const void* a, cudaDataType, int lda,
                            const void* b, cudaDataType, int ldb, const void*, void* c,
                            cudaDataType, int ldc, cublasComputeType_t, cublasGemmAlgo_t) {
  return Gemm{handle, ta, tb, m, n, k, a, lda, b, ldb, c, ldc}.Run();
}

cublasStatus_t cublasSgemmEx(cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb,
                             int m, int n, int k, const float*, const void* a, cudaDataType,
                             int lda, const void* b, cudaDataType, int ldb, const float*, void* c,
                             cudaDataType, int ldc) {
  return Gemm{handle, ta, tb, m, n, k, a, lda, b, ldb, c, ldc}.Run();
}

cublasStatus_t cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb,
                              int m, int n, int k, const float*, const float* a, int lda,
                              const float* b, int ldb, const float*, float* c, int ldc) {
  return Gemm{handle, ta, tb, m, n, k, a, lda, b, ldb, c, ldc}.Run();
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t ta,
                                          cublasOperation_t tb, int m, int n, int k, const void*,
                                          const void* a, cudaDataType, int lda, long long,
                                          const void* b, cudaDataType, int ldb, long long,
                                          const void*, void* c, cudaDataType, int ldc, long long,
                                          int batch, cublasComputeType_t, cublasGemmAlgo_t) {
  return Gemm{handle, ta, tb, m, n, k, a, lda, b, ldb, c, ldc}.Run(batch);
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t ta,
                                         cublasOperation_t tb, int m, int n, int k, const float*,
                                         const float* a, int lda, long long, const float* b,
                                         int ldb, long long, const float*, float* c, int ldc,
                                         long long, int batch) {
  return Gemm{handle, ta, tb, m, n, k, a, lda, b, ldb, c, ldc}.Run(batch);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType,
                                          uint64_t rows, uint64_t columns, int64_t) {
  *layout = reinterpret_cast<cublasLtMatrixLayout_t>(
      new MatrixLayout{static_cast<double>(rows), static_cast<double>(columns)});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  delete reinterpret_cast<MatrixLayout*>(layout);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t) {
  if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) {
    reinterpret_cast<MatrixLayout*>(layout)->batch = *static_cast<const int*>(value);
  }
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

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t, const void*, const void*,
                              cublasLtMatrixLayout_t, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t stream) {
  const auto& left = *reinterpret_cast<MatrixLayout*>(a_layout);
  const auto& out = *reinterpret_cast<MatrixLayout*>(d_layout);
  return Multiply(stream, left.rows * left.columns * out.columns * out.batch, {a, b, d});
}

}  // extern "C"
}  // namespace stand_in
