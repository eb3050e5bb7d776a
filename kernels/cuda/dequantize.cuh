#pragma once

#include "kernels/cuda/elementwise.cuh"

namespace cohort::kernels::cuda {
namespace {

// A thread writes eight values, whose codes are one word of nibbles or two of bytes.
template <typename T, bool kNibbles>
__global__ void __launch_bounds__(kElementwiseThreads) DequantizeKernel(DequantizeCall call) {
  const int column = ElementwiseColumn<8>();
  if (column >= call.width) return;
  const int64_t row = blockIdx.x, index = row * call.width + column;
  const float scale = call.scales[row * DivideUp(call.width, call.group) + column / call.group];
  constexpr int kWords = kNibbles ? 1 : 2;
  const auto words = reinterpret_cast<const Vector<uint32_t, kWords>*>(call.codes)[index / 8];
  Floats<8> values;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t code =
        kNibbles ? words[0] >> (4 * (i ^ 1)) & 15 : words[i / 4 % kWords] >> (8 * (i % 4)) & 255;
    values[i] = call.table[code] * scale;
  }
  Store<T, 8>(call.out, row * call.out_stride + column, values);
}

void Run(const DequantizeCall& call, Stream stream) {
  void (*const kernels[2][2])(DequantizeCall) = {
      {DequantizeKernel<float, false>, DequantizeKernel<float, true>},
      {DequantizeKernel<Bf16, false>, DequantizeKernel<Bf16, true>}};
  const int vectors = call.width / 8;
  Launch(kernels[call.is_bf16][call.has_nibbles],
         dim3(call.rows, DivideUp(vectors, kElementwiseThreads)),
         ThreadsFor(vectors, kElementwiseThreads), 0, stream, call);
}

}  // namespace
}  // namespace cohort::kernels::cuda
