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

// Both activations are x * sigmoid(linear * x + cubic * x^3).
struct Activator {
  __device__ explicit Activator(bool is_gelu)
      : linear(is_gelu ? 1.5957691216f : 1), cubic(is_gelu ? 0.0713548163f : 0) {}
  __device__ float Sigmoid(float x) const {
    return __fdividef(1, 1 + Exp(-x * (linear + cubic * x * x)));
  }

  const float linear, cubic;
};

template <int N>
__device__ __forceinline__ Floats<N> Gated(Floats<N> gate, const Floats<N>& up, bool is_gelu) {
#pragma unroll
  for (int i = 0; i < N; ++i) gate[i] = gate[i] * Activator(is_gelu).Sigmoid(gate[i]) * up[i];
  return gate;
}

// Replaces `gate` and `up` by their gradients.
template <int N>
__device__ __forceinline__ void GateBackward(const Floats<N>& grad, bool is_gelu, Floats<N>& gate,
                                             Floats<N>& up) {
  const Activator f(is_gelu);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float x = gate[i], sigmoid = f.Sigmoid(x);
    const float slope = sigmoid * (1 + x * (1 - sigmoid) * (f.linear + 3 * f.cubic * x * x));
    gate[i] = grad[i] * up[i] * slope;
    up[i] = grad[i] * x * sigmoid;
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kElementwiseThreads) GateKernel(GateCall call) {
  const int column = ElementwiseColumn<N>();
  if (column >= call.width) return;
  const int64_t narrow = int64_t{blockIdx.x} * call.width + column;
  const int64_t wide = int64_t{blockIdx.x} * call.width * 2 + column;
  const int64_t result = int64_t{blockIdx.x} * call.out_stride + column;
  Floats<N> gate = Load<T, N>(call.gate_up, wide), up = Load<T, N>(call.gate_up, wide + call.width);
  if (call.grad == nullptr) return Store<T, N>(call.out, result, Gated(gate, up, call.is_gelu));
  GateBackward(Load<T, N>(call.grad, narrow), call.is_gelu, gate, up);
  Store<T, N>(call.out, result, gate);
  Store<T, N>(call.out, result + call.width, up);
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

}  // namespace
}  // namespace cohort::kernels::cuda
