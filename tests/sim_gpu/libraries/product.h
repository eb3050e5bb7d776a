#pragma once

#include <cublasLt.h>

#include "tests/sim_gpu/libraries/numbers.h"

namespace sim_gpu {

// Column-major, as cuBLAS takes it.
struct Matrix {
  Rows Columns(int64_t batch) const;

  const void* data = nullptr;
  cudaDataType type = CUDA_R_32F;
  int64_t leading = 0, batch_stride = 0;
};

// d = activation(alpha * op(a) * op(b) + beta * c + bias), from the raw arguments of a call.
struct Product {
  cublasStatus_t Queue(cudaStream_t stream) const;

  bool transposes_a = false, transposes_b = false;
  int64_t m = 0, n = 0, k = 0, batches = 1;
  const void *alpha = nullptr, *beta = nullptr;
  Matrix a, b, c, d;
  bool in_tf32 = false;  // float32 factors keep only ten bits.
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  void* bias = nullptr;
};

}  // namespace sim_gpu
