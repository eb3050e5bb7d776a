#pragma once

#include "kernels/cuda/elementwise.cuh"

// What flash attention and cuDNN need around them where samples share a prompt.
namespace cohort::kernels::cuda {
namespace {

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

__global__ void __launch_bounds__(kElementwiseThreads) JoinPassesKernel(JoinPassesCall call) {
  const int column = ElementwiseColumn<8>();
  if (column >= call.width) return;
  const int64_t row = blockIdx.x, head = int64_t{column / call.head_dim} * call.tokens + row;
  float lse = call.own_lse[head];
  if (call.token_table[row].prefix_length > 0) {
    const float other = call.prompt_lse[head], top = fmaxf(lse, other);
    const float own_weight = Exp(lse - top), other_weight = Exp(other - top);
    const float sum = own_weight + other_weight, inverse = 1 / sum;
    Floats<8> out = Load<Bf16, 8>(call.out, row * call.out_stride + column);
    const Floats<8> seen = Load<Bf16, 8>(call.prompt_out, row * call.width + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) out[i] = (out[i] * own_weight + seen[i] * other_weight) * inverse;
    Store<Bf16, 8>(call.out, row * call.out_stride + column, out);
    lse = top + logf(sum);
  }
  if (column % call.head_dim == 0) call.lse[head] = lse;
}

__global__ void __launch_bounds__(kElementwiseThreads) AddPassKernel(AddPassCall call) {
  const int column = ElementwiseColumn<8>();
  const auto add = [&](const void* addend, void* sums, int width) {
    if (column >= width) return;
    const int64_t index = int64_t{blockIdx.x} * width + column;
    const Floats<8> x = Load<Bf16, 8>(addend, index);
    Floats<8> sum = Load<Bf16, 8>(sums, index);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += x[i];
    Store<Bf16, 8>(sums, index, sum);
  };
  const PackedToken token = call.token_table[blockIdx.x];
  if (token.prefix_length > 0) add(call.q, call.sum_q, call.width);
  if (token.readers == 1) return;
  add(call.k, call.sum_k, call.key_width);
  add(call.v, call.sum_v, call.key_width);
}

void Run(const SumCopiesCall& call, Stream stream) {
  LaunchElementwise<8>(SumCopiesKernel, call, stream);
}

void Run(const JoinPassesCall& call, Stream stream) {
  LaunchElementwise<8>(JoinPassesKernel, call, stream);
}

void Run(const AddPassCall& call, Stream stream) {
  LaunchElementwise<8>(AddPassKernel, call, stream);
}

}  // namespace
}  // namespace cohort::kernels::cuda
