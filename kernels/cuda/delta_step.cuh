#pragma once

#include "kernels/cuda/elementwise.cuh"

// One token of Gated DeltaNet. Several value heads read one key head, so the convolution, which
// moves the tail in place, is a kernel of its own.
namespace cohort::kernels::cuda {
namespace {

__device__ __forceinline__ float Logistic(float x) { return 1 / (1 + expf(-x)); }
__device__ __forceinline__ float Softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

template <typename T>
__global__ void __launch_bounds__(kElementwiseThreads) DeltaConvolveKernel(DeltaStepCall call) {
  const int64_t row = blockIdx.x, channels = call.channels;
  const int channel = ElementwiseColumn<1>();
  if (channel >= channels || call.targets[row] == 0) return;
  const float* const earlier = call.tails + call.sources[row] * channels * call.history + channel;
  float* const later = call.tails + call.targets[row] * channels * call.history + channel;
  float sum = 0;
  for (int i = 0; i <= call.history; ++i) {
    const float x = i < call.history ? earlier[i * channels]
                                     : Load<T, 1>(call.joined, row * call.columns + channel)[0];
    sum += x * call.convolution[i * channels + channel];
    if (i > 0) later[(i - 1) * channels] = x;
  }
  call.mixed[row * channels + channel] = sum * Logistic(sum);
}

// A block for each head of each row, and a thread for each column of its state. With kUsual the
// column fits in its registers, and otherwise it is read twice.
template <typename T, bool kUsual>
__global__ void __launch_bounds__(kUsual ? kFusedDeltaDim : kMostThreads)
    DeltaStateKernel(DeltaStepCall call) {
  const int keys = kUsual ? kFusedDeltaDim : call.key_dim;
  const int values = kUsual ? kFusedDeltaDim : call.value_dim;
  const int64_t row = blockIdx.x;
  const int head = blockIdx.y, column = min(static_cast<int>(threadIdx.x), values - 1);
  const bool has_column = threadIdx.x < static_cast<unsigned>(values);
  const int64_t result = row * call.out_stride + head * values + column;
  if (call.targets[row] == 0) {
    if (has_column) Store<T, 1>(call.out, result, {{0}});
    return;
  }
  const auto column_in = [&](int64_t slot) {
    return call.matrices + (slot * call.value_heads + head) * keys * values + column;
  };
  const float* const state = column_in(call.sources[row]);
  float* const next = column_in(call.targets[row]);
  float held[kUsual ? kFusedDeltaDim : 1] = {};
  if constexpr (kUsual) {
#pragma unroll
    for (int i = 0; i < kFusedDeltaDim; ++i) held[i] = state[i * values];
  }
  const auto old = [&](int i) { return kUsual ? held[kUsual ? i : 0] : state[i * values]; };

  float* const q = Shared<float>() + kReduceWords;
  float* const k = q + keys;
  const float* const mixed = call.mixed + row * call.channels;
  const int key_head = head / (call.value_heads / call.key_heads);
  float q_squares = 0, k_squares = 0;
  for (int i = threadIdx.x; i < keys; i += blockDim.x) {
    q[i] = mixed[key_head * keys + i];
    k[i] = mixed[(call.key_heads + key_head) * keys + i];
    q_squares += q[i] * q[i];
    k_squares += k[i] * k[i];
  }
  const float q_scale = rsqrtf((BlockSum(q_squares) + kDeltaKeyEpsilon) * keys);
  const float k_scale = rsqrtf(BlockSum(k_squares) + kDeltaKeyEpsilon);

  const auto gate = [&](int index) {
    return Load<T, 1>(call.joined, row * call.columns + call.channels + index)[0];
  };
  const float z = gate(head * values + column);
  const float beta = Logistic(gate(call.value_heads * values + head));
  const float step = gate(call.value_heads * (values + 1) + head) + call.bias[head];
  const float decay = expf(-call.rate[head] * Softplus(step));
  float read = 0;
  if (has_column) {
    float recalled = 0;
#pragma unroll
    for (int i = 0; i < keys; ++i) recalled += k[i] * old(i);
    const float v = mixed[2 * call.key_heads * keys + head * values + column];
    const float write = (v - recalled * k_scale * decay) * beta * k_scale;
    if (kUsual) __syncwarp();  // Or the compiler would hold all of k in registers too.
#pragma unroll
    for (int i = 0; i < keys; ++i) {
      const float value = old(i) * decay + k[i] * write;
      next[i * values] = value;
      read += q[i] * value;
    }
  }
  read *= q_scale;
  const float inverse = rsqrtf(BlockSum(read * read) / values + call.epsilon);
  if (has_column)
    Store<T, 1>(call.out, result, {{read * inverse * call.norm[column] * z * Logistic(z)}});
}

void Run(const DeltaStepCall& call, Stream stream) {
  Launch(call.is_bf16 ? DeltaConvolveKernel<Bf16> : DeltaConvolveKernel<float>,
         dim3(call.rows, DivideUp(call.channels, kElementwiseThreads)), kElementwiseThreads, 0,
         stream, call);
  void (*const kernels[2][2])(DeltaStepCall) = {
      {DeltaStateKernel<float, false>, DeltaStateKernel<float, true>},
      {DeltaStateKernel<Bf16, false>, DeltaStateKernel<Bf16, true>}};
  const bool is_usual = call.key_dim == kFusedDeltaDim && call.value_dim == kFusedDeltaDim;
  Launch(kernels[call.is_bf16][is_usual], dim3(call.rows, call.value_heads),
         ThreadsFor(call.value_dim, kMostThreads), kReduceBytes + 2 * sizeof(float) * call.key_dim,
         stream, call);
}

}  // namespace
}  // namespace cohort::kernels::cuda
