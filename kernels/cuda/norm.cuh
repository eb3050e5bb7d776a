#pragma once

#include "kernels/cuda/common.cuh"

// RMS norm, with a block for each token. A thread keeps its first vector in registers across the
// reduction, which covers bfloat16 rows of up to 8,192, and reads any further ones again.
namespace cohort::kernels::cuda {
namespace {

template <typename T, int N>
__device__ __forceinline__ Floats<N> LoadScale(const NormWeights& norm, int column) {
  Floats<N> scale = Load<T, N>(norm.weight, column);
#pragma unroll
  for (int i = 0; i < N; ++i) scale[i] += norm.offset;
  return scale;
}

template <typename T, int N>
__global__ void __launch_bounds__(kMostThreads) NormKernel(NormCall call) {
  const int64_t row = int64_t{blockIdx.x} * call.width;
  const int first = threadIdx.x * N;
  Floats<N> kept = {};
  float squares = 0;
  for (int column = first; column < call.width; column += blockDim.x * N) {
    Floats<N> x = Load<T, N>(call.x, row + column);
    if (call.residual != nullptr) {
      const Floats<N> residual = Load<T, N>(call.residual, row + column);
      // The backward pass sees only the rounded sum, so that is what the norm must see.
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = Rounded<T>(x[i] + residual[i]);
      Store<T, N>(call.sum, row + column, x);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) squares += x[i] * x[i];
    if (column == first) kept = x;
  }
  const float inverse = rsqrtf(BlockSum(squares) / call.width + call.norm.epsilon);
  for (int column = first; column < call.width; column += blockDim.x * N) {
    if (column != first) kept = Load<T, N>(call.residual ? call.sum : call.x, row + column);
    const Floats<N> scale = LoadScale<T, N>(call.norm, column);
#pragma unroll
    for (int i = 0; i < N; ++i) kept[i] = kept[i] * inverse * scale[i];
    Store<T, N>(call.normed, int64_t{blockIdx.x} * call.normed_stride + column, kept);
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kMostThreads) NormBackwardKernel(NormBackwardCall call) {
  const int64_t row = int64_t{blockIdx.x} * call.width;
  const int first = threadIdx.x * N;
  const auto load = [&](int column, Floats<N>& x, Floats<N>& grad) {
    x = Load<T, N>(call.sum, row + column);
    grad = Load<T, N>(call.grad_normed, int64_t{blockIdx.x} * call.grad_normed_stride + column);
    const Floats<N> scale = LoadScale<T, N>(call.norm, column);
#pragma unroll
    for (int i = 0; i < N; ++i) grad[i] *= scale[i];
  };
  Floats<N> kept_x = {}, kept_grad = {};
  float squares = 0, along = 0;
  for (int column = first; column < call.width; column += blockDim.x * N) {
    Floats<N> x, grad;
    load(column, x, grad);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      squares += x[i] * x[i];
      along += x[i] * grad[i];
    }
    if (column == first) {
      kept_x = x;
      kept_grad = grad;
    }
  }
  const float inverse = rsqrtf(BlockSum(squares) / call.width + call.norm.epsilon);
  const float pull = BlockSum(along) / call.width * inverse * inverse;
  for (int column = first; column < call.width; column += blockDim.x * N) {
    if (column != first) load(column, kept_x, kept_grad);
    Floats<N> grad = {};
    if (call.grad_sum != nullptr) {
      grad = Load<T, N>(call.grad_sum, int64_t{blockIdx.x} * call.grad_sum_stride + column);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) grad[i] += (kept_grad[i] - kept_x[i] * pull) * inverse;
    Store<T, N>(call.grad, int64_t{blockIdx.x} * call.grad_stride + column, grad);
  }
}

void Run(const NormCall& call, Stream stream) {
  const bool is_aligned =
      AreAligned(call.norm.weight, call.x, call.residual, call.sum, call.normed);
  WithVectors(call.is_bf16, call.width | call.normed_stride, is_aligned, [&]<typename T, int N>() {
    Launch(NormKernel<T, N>, call.tokens, ThreadsFor(call.width / N, kMostThreads), kReduceBytes,
           stream, call);
  });
}

void Run(const NormBackwardCall& call, Stream stream) {
  const bool is_aligned =
      AreAligned(call.norm.weight, call.sum, call.grad_normed, call.grad_sum, call.grad);
  const int widths = call.width | call.grad_normed_stride | call.grad_sum_stride | call.grad_stride;
  WithVectors(call.is_bf16, widths, is_aligned, [&]<typename T, int N>() {
    Launch(NormBackwardKernel<T, N>, call.tokens, ThreadsFor(call.width / N, kMostThreads),
           kReduceBytes, stream, call);
  });
}

}  // namespace
}  // namespace cohort::kernels::cuda
