#pragma once

#include "kernels/cuda/kv_pages.cuh"
#include "kernels/cuda/norm.cuh"

// The split into q, k and v, with their norms, the rotation and the cache write. A few lanes share
// a head, and each takes the same columns of both its halves. With a norm they read the head twice,
// the second time from the L1 cache.
namespace cohort::kernels::cuda {
namespace {

constexpr int kRotaryThreads = 128;

COHORT_HOST_DEVICE inline int LanesPerHead(int half, int vector) {
  int lanes = 1;
  while (lanes < kWarp && lanes * vector < half) lanes *= 2;
  return lanes;
}

template <int N>
struct Halves {
  Floats<N> low, high;
};

// One thread's share of one head of one token. A thread whose head is -1, or past the last, gets no
// columns, but stays for the shuffles.
template <typename T, int N>
struct HeadShare {
  // For a grid over all tokens and heads.
  __device__ explicit HeadShare(const RotaryCall& call)
      : HeadShare(
            call, blockIdx.x,
            (blockIdx.y * blockDim.x + threadIdx.x) / LanesPerHead(call.shape.head_dim / 2, N)) {}

  __device__ HeadShare(const RotaryCall& call, int64_t token, int head)
      : call(call), token(token), half(call.shape.head_dim / 2) {
    const auto [heads, kv_heads, head_dim] = call.shape;
    const int all_heads = heads + 2 * kv_heads;
    lanes = LanesPerHead(half, N);
    first = head >= 0 && head < all_heads ? threadIdx.x % lanes * N : half;
    joined = (token * all_heads + head) * head_dim;
    grad_joined = token * call.grad_joined_stride + head * head_dim;
    is_query = head < heads;
    is_value = head >= heads + kv_heads;
    own_head = is_query ? head : head - heads - (is_value ? kv_heads : 0);
    part = is_query ? call.q : is_value ? call.v : call.k;
    split = (token * (is_query ? heads : kv_heads) + own_head) * head_dim;
    norm = is_query ? call.q_norm : is_value ? NormWeights{} : call.k_norm;
  }

  __device__ Halves<N> Read(const void* array, int64_t index) const {
    return {Load<T, N>(array, index), Load<T, N>(array, index + half)};
  }

  __device__ void Write(void* array, int64_t index, const Halves<N>& x) const {
    Store<T, N>(array, index, x.low);
    Store<T, N>(array, index + half, x.high);
  }

  __device__ void Scale(int column, float factor, Halves<N>& x) const {
    const Halves<N> scale = {LoadScale<T, N>(norm, column), LoadScale<T, N>(norm, column + half)};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      x.low[i] *= factor * scale.low[i];
      x.high[i] *= factor * scale.high[i];
    }
  }

  __device__ void Rotate(int column, float direction, Halves<N>& x) const {
    if (is_value) return;
    const Floats<N> cos = Load<float, N>(call.cos, token * half + column);
    const Floats<N> sin = Load<float, N>(call.sin, token * half + column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float low = x.low[i], high = x.high[i];
      x.low[i] = low * cos[i] - high * sin[i] * direction;
      x.high[i] = high * cos[i] + low * sin[i] * direction;
    }
  }

  // The mean over the head of what its lanes have added up.
  __device__ float Mean(float sum) const { return WarpReduce(sum, Sum(), lanes) / (2 * half); }

  const RotaryCall& call;
  const int64_t token;
  int half, lanes, first, own_head;
  bool is_query, is_value;
  // Where the head starts in the joined matrix, in its gradient, and in `part`.
  int64_t joined, grad_joined, split;
  void* part;
  NormWeights norm;
};

template <int N>
__device__ __forceinline__ float Dot(const Halves<N>& a, const Halves<N>& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += a.low[i] * b.low[i] + a.high[i] * b.high[i];
  return sum;
}

// Calls write(column, values) for the thread's share of the result. The whole warp calls it.
template <typename T, int N, typename Write>
__device__ __forceinline__ void RotateHead(const HeadShare<T, N>& share, Write write) {
  const bool has_norm = share.norm.weight != nullptr;
  float squares = 0;
  for (int column = share.first; has_norm && column < share.half; column += share.lanes * N) {
    const Halves<N> x = share.Read(share.call.joined, share.joined + column);
    squares += Dot(x, x);
  }
  const float inverse = rsqrtf(share.Mean(squares) + share.norm.epsilon);
  for (int column = share.first; column < share.half; column += share.lanes * N) {
    Halves<N> x = share.Read(share.call.joined, share.joined + column);
    if (has_norm) share.Scale(column, inverse, x);
    share.Rotate(column, 1, x);
    write(column, x.low);
    write(column + share.half, x.high);
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kRotaryThreads) RotaryKernel(RotaryCall call) {
  const HeadShare<T, N> share(call);
  void* const cache = share.is_query   ? nullptr
                      : share.is_value ? call.cached_values
                                       : call.cached_keys;
  const int64_t slot = cache != nullptr ? call.slots[blockIdx.x] : 0;
  const int64_t cached = HeadAt(slot, call.shape.kv_heads, share.own_head) * call.shape.head_dim;
  RotateHead(share, [&](int column, const Floats<N>& x) {
    Store<T, N>(share.part, share.split + column, x);
    if (cache != nullptr) Store<T, N>(cache, cached + column, x);
  });
}

template <typename T, int N>
__global__ void __launch_bounds__(kRotaryThreads) RotaryBackwardKernel(RotaryCall call) {
  const HeadShare<T, N> share(call);
  const bool has_norm = share.norm.weight != nullptr;
  const auto scaled_gradient = [&](int column) {
    Halves<N> grad = share.Read(share.part, share.split + column);
    share.Rotate(column, -1, grad);
    if (has_norm) share.Scale(column, 1, grad);
    return grad;
  };
  float squares = 0, along = 0;
  for (int column = share.first; has_norm && column < share.half; column += share.lanes * N) {
    const Halves<N> x = share.Read(call.joined, share.joined + column);
    squares += Dot(x, x);
    along += Dot(x, scaled_gradient(column));
  }
  const float inverse = rsqrtf(share.Mean(squares) + share.norm.epsilon);
  const float pull = share.Mean(along) * inverse * inverse;
  for (int column = share.first; column < share.half; column += share.lanes * N) {
    Halves<N> grad = scaled_gradient(column);
    if (has_norm) {
      const Halves<N> x = share.Read(call.joined, share.joined + column);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        grad.low[i] = (grad.low[i] - x.low[i] * pull) * inverse;
        grad.high[i] = (grad.high[i] - x.high[i] * pull) * inverse;
      }
    }
    share.Write(call.grad_joined, share.grad_joined + column, grad);
  }
}

void Run(const RotaryCall& call, Stream stream) {
  const bool is_aligned =
      AreAligned(call.q_norm.weight, call.k_norm.weight, call.cos, call.sin, call.joined, call.q,
                 call.k, call.v, call.cached_keys, call.cached_values, call.grad_joined);
  const int half = call.shape.head_dim / 2;
  const auto launch = [&]<typename T, int N>() {
    const int threads = (call.shape.heads + 2 * call.shape.kv_heads) * LanesPerHead(half, N);
    Launch(call.grad_joined != nullptr ? RotaryBackwardKernel<T, N> : RotaryKernel<T, N>,
           dim3(call.tokens, DivideUp(threads, kRotaryThreads)), kRotaryThreads, 0, stream, call);
  };
  const int widths = half | call.grad_joined_stride;
  if (call.is_bf16 && is_aligned && widths % 8 == 4) {
    launch.operator()<Bf16, 4>();  // Vision towers have heads of 72.
  } else {
    WithVectors(call.is_bf16, widths, is_aligned, launch);
  }
}

}  // namespace
}  // namespace cohort::kernels::cuda
