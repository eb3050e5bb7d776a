#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/calls.h"

#ifdef __CUDACC__
#include "kernels/cuda/hardware.cuh"
#endif

// Vector loads and reductions.
namespace cohort::kernels::cuda {
namespace {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;
constexpr int kMostThreads = 1024;
constexpr float kLog2E = 1.4426950409f;

// Enough whole warps for one item a thread, up to `most` threads.
int ThreadsFor(int items, int most) {
  return items >= most ? most : items < kWarp ? kWarp : DivideUp(items, kWarp) * kWarp;
}

struct Bf16 {
  uint16_t bits;
};

// Calls launch<T, N>() with the element type, and with as many elements as fill 16 bytes if rows of
// `width` keep that alignment, or else with one. Several widths and strides are or-ed together.
template <typename Launcher>
void WithVectors(bool is_bf16, int width, bool is_aligned, Launcher launch) {
  const bool is_wide = is_aligned && width % (is_bf16 ? 8 : 4) == 0;
  if (is_bf16) {
    is_wide ? launch.template operator()<Bf16, 8>() : launch.template operator()<Bf16, 1>();
  } else {
    is_wide ? launch.template operator()<float, 4>() : launch.template operator()<float, 1>();
  }
}

// N values that move with one instruction, or with two if they exceed 16 bytes.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  __device__ T& operator[](int i) { return values[i]; }
  __device__ T operator[](int i) const { return values[i]; }
  T values[N];
};

template <int N>
using Floats = Vector<float, N>;

// Undoes PackBf16.
__device__ __forceinline__ Floats<2> Unpack(uint32_t pair) {
  return {{__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)}};
}

// The N elements of type T from `index` on.
template <typename T, int N>
__device__ __forceinline__ Floats<N> Load(const void* array, int64_t index) {
  const T* const first = static_cast<const T*>(array) + index;
  if constexpr (std::is_same_v<T, float>) {
    return *reinterpret_cast<const Floats<N>*>(first);
  } else if constexpr (N == 1) {
    return {{__uint_as_float(uint32_t{first->bits} << 16)}};
  } else {
    const auto pairs = *reinterpret_cast<const Vector<uint32_t, N / 2>*>(first);
    Floats<N> x;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      x[2 * i] = Unpack(pairs[i])[0];
      x[2 * i + 1] = Unpack(pairs[i])[1];
    }
    return x;
  }
}

template <typename T, int N>
__device__ __forceinline__ void Store(void* array, int64_t index, const Floats<N>& x) {
  T* const first = static_cast<T*>(array) + index;
  if constexpr (std::is_same_v<T, float>) {
    *reinterpret_cast<Floats<N>*>(first) = x;
  } else if constexpr (N == 1) {
    first->bits = static_cast<uint16_t>(PackBf16(x[0], 0));
  } else {
    Vector<uint32_t, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = PackBf16(x[2 * i], x[2 * i + 1]);
    *reinterpret_cast<Vector<uint32_t, N / 2>*>(first) = pairs;
  }
}

// What x would be after a Store and a Load.
template <typename T>
__device__ __forceinline__ float Rounded(float x) {
  return std::is_same_v<T, float> ? x : __uint_as_float(PackBf16(0, x));
}

__device__ __forceinline__ float Exp(float x) { return Exp2(x * kLog2E); }

// A bijection under which unsigned order is the order of floats.
__device__ __forceinline__ uint32_t OrderedBits(float x) {
  const uint32_t bits = __float_as_uint(x);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// Larger for a larger x, and for the lower index of equal ones. Even a NaN has its place.
__device__ __forceinline__ uint64_t RankOf(float x, int index) {
  return uint64_t{OrderedBits(x)} << 32 | ~static_cast<uint32_t>(index);
}

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

// Reduces over each run of `lanes` lanes, a power of two. The whole warp must call it.
template <typename T, typename Op>
__device__ __forceinline__ T WarpReduce(T x, Op op, int lanes = kWarp) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) {
    if (step < lanes) x = op(x, __shfl_xor_sync(kAllLanes, x, step));
  }
  return x;
}

// A kernel that calls BlockReduce leaves it this much at the start of shared memory.
constexpr size_t kReduceBytes = kMostThreads / kWarp * sizeof(uint64_t);
constexpr int kReduceWords = kReduceBytes / sizeof(uint32_t);

// Every thread gets the same result, and it is the same in every run. It is also a barrier.
template <typename T, typename Op>
__device__ __forceinline__ T BlockReduce(T x, Op op, T identity) {
  T* const by_warp = Shared<T>();
  const unsigned lane = threadIdx.x % kWarp;
  x = WarpReduce(x, op);
  if (lane == 0) by_warp[threadIdx.x / kWarp] = x;
  __syncthreads();
  x = lane < blockDim.x / kWarp ? by_warp[lane] : identity;
  __syncthreads();  // The next reduction may overwrite the array from here on.
  return WarpReduce(x, op);
}

__device__ __forceinline__ float BlockSum(float x) { return BlockReduce(x, Sum(), 0.f); }
__device__ __forceinline__ float BlockMax(float x) { return BlockReduce(x, Max(), -INFINITY); }

}  // namespace
}  // namespace cohort::kernels::cuda
