#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/draws.h"

// Kernels in which a thread handles one vector of one token, and needs no other thread.
namespace cohort::kernels::cuda {
namespace {

constexpr int kElementwiseThreads = 256;

template <int N, typename Call>
void LaunchElementwise(void (*kernel)(Call), const Call& call, Stream stream) {
  const int vectors = call.width / N;
  Launch(kernel, dim3(call.tokens, DivideUp(vectors, kElementwiseThreads)),
         ThreadsFor(vectors, kElementwiseThreads), 0, stream, call);
}

template <int N>
__device__ __forceinline__ int ElementwiseColumn() {
  return (blockIdx.y * blockDim.x + threadIdx.x) * N;
}

template <typename T, int N>
__global__ void __launch_bounds__(kElementwiseThreads) GateKernel(GateCall call) {
  const int column = ElementwiseColumn<N>();
  if (column >= call.width) return;
  const int64_t narrow = int64_t{blockIdx.x} * call.width + column;
  const int64_t wide = int64_t{blockIdx.x} * call.width * 2 + column;
  const int64_t result = int64_t{blockIdx.x} * call.out_stride + column;
  const Floats<N> gate = Load<T, N>(call.gate_up, wide);
  const Floats<N> up = Load<T, N>(call.gate_up, wide + call.width);
  Floats<N> grad = {};
  if (call.grad != nullptr) grad = Load<T, N>(call.grad, narrow);

  // Both activations are x * sigmoid(linear * x + cubic * x^3).
  const float linear = call.is_gelu ? 1.5957691216f : 1;
  const float cubic = call.is_gelu ? 0.0713548163f : 0;
  Floats<N> sigmoid, out;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    sigmoid[i] = __fdividef(1, 1 + Exp(-gate[i] * (linear + cubic * gate[i] * gate[i])));
  }
  if (call.grad == nullptr) {
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] = gate[i] * sigmoid[i] * up[i];
    Store<T, N>(call.out, result, out);
    return;
  }
  Floats<N> grad_up;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float x = gate[i];
    const float slope = sigmoid[i] * (1 + x * (1 - sigmoid[i]) * (linear + 3 * cubic * x * x));
    out[i] = grad[i] * up[i] * slope;
    grad_up[i] = grad[i] * x * sigmoid[i];
  }
  Store<T, N>(call.out, result, out);
  Store<T, N>(call.out, result + call.width, grad_up);
}

template <typename T, int N>
__global__ void __launch_bounds__(kElementwiseThreads) DropoutKernel(DropoutCall call) {
  static_assert(N == 1 || N % kDropoutsPerDraw == 0);
  const int column = ElementwiseColumn<N>();
  if (column >= call.width) return;
  const int64_t index = int64_t{blockIdx.x} * call.width + column;
  const uint64_t key = Derive(call.keys[blockIdx.x], call.salt);
  Floats<N> x = Load<T, N>(call.x, index);
  uint64_t draw = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i % kDropoutsPerDraw == 0) draw = Derive(key, (column + i) / kDropoutsPerDraw);
    x[i] = IsKept(draw, N == 1 ? column : i, call.threshold) ? x[i] * call.factor : 0;
  }
  Store<T, N>(call.out, index, x);
}

__global__ void __launch_bounds__(kElementwiseThreads) SumCopiesKernel(SumCopiesCall call) {
  const int column = ElementwiseColumn<8>();
  if (column >= call.width) return;
  const PackedToken token = call.token_table[blockIdx.x];
  Floats<8> sum = {};
  for (int reader = token.first_reader; reader < token.first_reader + token.readers; ++reader) {
    const int64_t row = call.sequence_starts[reader] + token.position;
    const Floats<8> copy = Load<Bf16, 8>(call.copies, row * call.width + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += copy[i];
  }
  Store<Bf16, 8>(call.sums, int64_t{blockIdx.x} * call.width + column, sum);
}

void Run(const GateCall& call, Stream stream) {
  WithVectors(call.is_bf16, call.width | call.out_stride,
              AreAligned(call.gate_up, call.grad, call.out),
              [&]<typename T, int N>() { LaunchElementwise<N>(GateKernel<T, N>, call, stream); });
}

void Run(const DropoutCall& call, Stream stream) {
  WithVectors(call.is_bf16, call.width, AreAligned(call.x, call.out), [&]<typename T, int N>() {
    LaunchElementwise<N>(DropoutKernel<T, N>, call, stream);
  });
}

void Run(const SumCopiesCall& call, Stream stream) {
  LaunchElementwise<8>(SumCopiesKernel, call, stream);
}

}  // namespace
}  // namespace cohort::kernels::cuda
