#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "kernels/cuda/calls.h"
#include "tests/sim_gpu/emulator/simt.h"
#include "tests/sim_gpu/libraries/numbers.h"

// What kernels/cuda/hardware.cuh and CUDA's own headers give a kernel, for the CPU. The layouts are
// those of the PTX manual's "Matrix Fragments for mma.m16n8k16", "ldmatrix" and "movmatrix".

// GCC would merge the members of vectors of different sizes, and then warn about their bounds.
#define __device__ __attribute__((no_icf))
// Each kernel must stay a function with a symbol.
#define __global__ __attribute__((used, noinline))
#define __forceinline__ inline
#define __launch_bounds__(...)

namespace cohort::kernels::cuda {

using dim3 = emulator::Dim3;
using emulator::blockDim;
using emulator::blockIdx;
using emulator::CommitCopies;
using emulator::threadIdx;
using std::max;
using std::min;

template <typename Call>
void Launch(void (*kernel)(Call), dim3 grid, int threads, size_t shared_bytes, Stream, Call call) {
  emulator::RunGrid(grid, threads, shared_bytes, [&] { kernel(call); });
}

template <typename T>
T* Shared() {
  return static_cast<T*>(emulator::SharedMemory());
}

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }
inline float __fdividef(float a, float b) { return std::abs(b) > 0x1p126f ? a * 0 : a / b; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline void atomicAdd(uint32_t* sum, uint32_t amount) { *sum += amount; }

inline uint32_t atomicInc(uint32_t* count, uint32_t most) {
  return std::exchange(*count, *count >= most ? 0 : *count + 1);
}
inline void __threadfence() {}  // Blocks run one after another.

inline float Exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

inline uint32_t PackBf16(float low, float high) {
  return uint32_t{sim_gpu::ToBf16(high)} << 16 | sim_gpu::ToBf16(low);
}

inline uint32_t MultiplyBf16(uint32_t a, uint32_t b) {
  // In float64 no factor is subnormal, which would be slow.
  const auto value = [](uint32_t bits) -> double {
    const uint32_t size = bits & 0x7FFF;
    return (bits & 0x8000 ? -1 : 1) * (size < 0x80 ? size * 0x1p-133 : sim_gpu::FromBf16(size));
  };
  return PackBf16(value(a) * value(b), value(a >> 16) * value(b >> 16));
}

inline void __syncthreads() { emulator::SyncBlock(); }
inline void __syncwarp() { emulator::Exchange(emulator::Collective::kSync, {}); }

template <typename T>
T __shfl_sync(unsigned mask, T x, unsigned lane) {
  if (mask != 0xFFFFFFFF) emulator::Fail("only shuffles of the whole warp are emulated");
  emulator::Offer offer = {};
  std::memcpy(offer.data(), &x, sizeof(T));
  std::memcpy(&x, &emulator::Exchange(emulator::Collective::kShuffle, offer)[lane % 32], sizeof(T));
  return x;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T x, unsigned step) {
  return __shfl_sync(mask, x, threadIdx.x ^ step);
}

inline uint32_t __ballot_sync(unsigned mask, bool vote) {
  if (mask != 0xFFFFFFFF) emulator::Fail("only votes of the whole warp are emulated");
  const emulator::Offers& votes = emulator::Exchange(emulator::Collective::kShuffle, {vote});
  uint32_t lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= votes[lane][0] << lane;
  return lanes;
}

inline int __popc(uint32_t bits) { return std::popcount(bits); }

inline int __ffs(uint32_t bits) { return bits == 0 ? 0 : std::countr_zero(bits) + 1; }

inline void CopyAsync(void* shared, const void* global, bool is_wanted) {
  emulator::StartCopy(shared, is_wanted ? global : nullptr);
}

template <int kPending>
void WaitForCopies() {
  emulator::FinishCopies(kPending);
}

// Each lane offers the row that it points to. Rows of one matrix that share memory banks would be
// read one after another, which is taken as a fault here.
inline const emulator::Offers& MatrixRows(const void* shared) {
  constexpr int kBanks = 4;  // The offer's word that names them.
  emulator::CheckSharedChunk(shared);
  emulator::Offer offer = {};
  std::memcpy(offer.data(), shared, 16);
  offer[kBanks] = 1 << reinterpret_cast<uintptr_t>(shared) / 16 % 8;
  const emulator::Offers& rows = emulator::Exchange(emulator::Collective::kLoadMatrices, offer);
  uint32_t banks = 0;
  for (int row = 0; row < 8; ++row) banks |= rows[threadIdx.x % 32 / 8 * 8 + row][kBanks];
  if (banks != 0xFF) emulator::Fail("ldmatrix has a bank conflict");
  return rows;
}

inline uint32_t Half(uint32_t pair, unsigned index) { return pair >> index % 2 * 16 & 0xFFFF; }

inline void LoadMatrices(uint32_t (&out)[4], const void* shared) {
  const emulator::Offers& rows = MatrixRows(shared);
  const unsigned lane = threadIdx.x % 32;
  for (int matrix = 0; matrix < 4; ++matrix) out[matrix] = rows[8 * matrix + lane / 4][lane % 4];
}

inline void LoadMatricesTransposed(uint32_t (&out)[4], const void* shared) {
  const emulator::Offers& rows = MatrixRows(shared);
  const unsigned column = threadIdx.x % 32 / 4;
  for (int matrix = 0; matrix < 4; ++matrix) {
    const unsigned row = 8 * matrix + threadIdx.x % 4 * 2;
    out[matrix] = Half(rows[row][column / 2], column) | Half(rows[row + 1][column / 2], column)
                                                            << 16;
  }
}

inline uint32_t TransposeMatrix(uint32_t pair) {
  const emulator::Offers& pairs = emulator::Exchange(emulator::Collective::kShuffle, {pair});
  const unsigned column = threadIdx.x % 32 / 4, row = threadIdx.x % 4 * 2;
  return Half(pairs[4 * row + column / 2][0], column) |
         Half(pairs[4 * row + 4 + column / 2][0], column) << 16;
}

// Lane 4g + t holds two pairs of each of A's rows g and g + 8 and of B's column g, and gets the
// columns 2t and 2t + 1 of those rows.
__attribute__((noinline, no_sanitize("undefined"))) inline void Mma(float (&c)[4],
                                                                    const uint32_t (&a)[4],
                                                                    uint32_t b0, uint32_t b1) {
  using Words = uint32_t __attribute__((vector_size(16)));
  using Floats = float __attribute__((vector_size(16)));
  const emulator::Offers& lanes =
      emulator::Exchange(emulator::Collective::kMma, {a[0], a[1], a[2], a[3], b0, b1});
  const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  Floats sum = {c[0], c[1], c[2], c[3]};
  for (unsigned part = 0; part < 4; ++part) {
    const emulator::Offer& rows = lanes[4 * g + part];
    const emulator::Offer &even = lanes[8 * t + part], &odd = lanes[8 * t + 4 + part];
    for (unsigned half = 0; half < 2; ++half) {
      const Words left = {rows[2 * half], rows[2 * half], rows[2 * half + 1], rows[2 * half + 1]};
      const Words right = {even[4 + half], odd[4 + half], even[4 + half], odd[4 + half]};
      sum += Floats(left << 16) * Floats(right << 16) +
             Floats(left & 0xFFFF0000) * Floats(right & 0xFFFF0000);
    }
  }
  std::memcpy(c, &sum, sizeof(sum));
}

}  // namespace cohort::kernels::cuda
