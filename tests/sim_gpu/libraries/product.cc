#include "tests/sim_gpu/libraries/product.h"

#include <algorithm>
#include <cmath>

#include "tests/sim_gpu/cuda/memory.h"
#include "tests/sim_gpu/queue.h"

namespace sim_gpu {
namespace {

// The rows [first, first + count) of an operand, each with its k terms side by side.
void ReadTerms(const Product& call, const Rows& from, bool along_columns, int64_t first,
               int64_t count, float* to) {
  const int64_t k = call.k;
  if (along_columns) {
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t p = 0; p < k; ++p) to[i * k + p] = from.Get(first + i, 0, p);
    }
  } else {
    for (int64_t p = 0; p < k; ++p) {
      for (int64_t i = 0; i < count; ++i) to[i * k + p] = from.Get(p, 0, first + i);
    }
  }
  for (int64_t i = 0; call.in_tf32 && i < count * k; ++i) {
    to[i] = std::bit_cast<float>(std::bit_cast<uint32_t>(to[i]) & 0xFFFFE000);
  }
}

float Activate(uint32_t epilogue, float x) {
  if (epilogue & CUBLASLT_EPILOGUE_RELU) return std::max(x, 0.f);
  if (!(epilogue & CUBLASLT_EPILOGUE_GELU)) return x;
  return 0.5f * x * (1 + std::tanh(0.79788456f * (x + 0.044715f * x * x * x)));
}

void Multiply(const Product& call, float alpha, float beta) {
  constexpr int64_t kBlock = 16;  // Rows of A that stay in the cache.
  const int64_t k = call.k;
  std::vector<float> left(kBlock * k), right(call.n * k);
  for (int64_t batch = 0; batch < call.batches; ++batch) {
    const Rows c = call.c.Columns(batch), d = call.d.Columns(batch), bias = {call.bias, d.is_bf16};
    ReadTerms(call, call.b.Columns(batch), !call.transposes_b, 0, call.n, right.data());
    for (int64_t first = 0; first < call.m; first += kBlock) {
      const int64_t count = std::min(kBlock, call.m - first);
      ReadTerms(call, call.a.Columns(batch), call.transposes_a, first, count, left.data());
      for (int64_t j = 0; j < call.n; ++j) {
        for (int64_t i = first; i < first + count; ++i) {
          float x = alpha * Dot(left.data() + (i - first) * k, right.data() + j * k, k);
          if (beta != 0) x += beta * c.Get(j, 0, i);
          if (call.epilogue & CUBLASLT_EPILOGUE_BIAS) x += bias.Get(0, 0, i);
          d.Set(j, 0, i, Activate(call.epilogue, x));
        }
      }
    }
  }
}

void AddEffortOf(const Product& call, cudaStream_t stream) {
  constexpr int64_t kMostRanks = 64;
  const auto bytes = [](const Matrix& matrix) { return matrix.type == CUDA_R_16BF ? 2.0 : 4.0; };
  const int sums = *static_cast<const float*>(call.beta) == 0 ? 1 : 2;
  const double moved =
      bytes(call.a) * (call.m + call.n) * call.k + sums * bytes(call.d) * call.m * call.n;
  // A result's rows are its n, and a decode step has few.
  const bool is_low_rank =
      std::min(call.m, call.k) <= kMostRanks || (call.n <= kMostRanks && call.transposes_b);
  AddEffort(stream, is_low_rank ? "low rank" : "products",
            {2.0 * call.m * call.n * call.k * call.batches, moved * call.batches});
}

}  // namespace

Rows Matrix::Columns(int64_t batch) const {
  const bool is_bf16 = type == CUDA_R_16BF;
  char* const first = static_cast<char*>(const_cast<void*>(data));
  return {first + batch * batch_stride * (is_bf16 ? 2 : 4), is_bf16, leading};
}

cublasStatus_t Product::Queue(cudaStream_t stream) const {
  static const Kernel& kernel = Kernel::Named("cuBLAS");
  constexpr uint32_t kKnownEpilogues =
      CUBLASLT_EPILOGUE_DEFAULT | CUBLASLT_EPILOGUE_RELU_BIAS | CUBLASLT_EPILOGUE_GELU;
  const auto lock = Lock();
  if (a.leading < std::max<int64_t>(transposes_a ? k : m, 1) ||
      b.leading < std::max<int64_t>(transposes_b ? n : k, 1) ||
      std::min(c.leading, d.leading) < std::max<int64_t>(m, 1) || a.type != b.type) {
    Misuse(cudaErrorInvalidValue, "a leading dimension or a type that cuBLAS refuses");
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  for (const Matrix& matrix : {a, b, d}) {
    if (matrix.type != CUDA_R_16BF && matrix.type != CUDA_R_32F)
      Fault("not simulated: a product of this type");
    if (m * n * k > 0) RequireOnDevice(matrix.data, kernel.name);
  }
  if ((epilogue & ~kKnownEpilogues) != 0 || DeviceOf(alpha) >= 0)
    Fault("not simulated: this epilogue, or a product's factor on the device");
  if (StickyError() != cudaSuccess) return CUBLAS_STATUS_EXECUTION_FAILED;

  TallyOf(StreamOf(stream)).product_flops += 2.0 * m * n * k * batches;
  AddEffortOf(*this, stream);
  const float scale = *static_cast<const float*>(alpha), kept = *static_cast<const float*>(beta);
  const auto compute = [call = *this, scale, kept] { Multiply(call, scale, kept); };
  return Launch(stream, kernel, compute) ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

}  // namespace sim_gpu
