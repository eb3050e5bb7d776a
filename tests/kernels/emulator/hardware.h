#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/cuda/calls.h"
#include "tests/kernels/emulator/simt.h"

// What kernels/cuda/hardware.cuh and CUDA's own headers give a kernel, for the CPU. The layouts are
// those of the PTX manual's "Matrix Fragments for mma.m16n8k16" and "ldmatrix".

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)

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

inline float Exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

inline uint32_t PackBf16(float low, float high) {
  const auto round = [](float x) -> uint32_t {
    const uint32_t bits = __float_as_uint(x);
    return std::isnan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return round(high) << 16 | round(low);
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

inline void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const emulator::Offers& lanes =
      emulator::Exchange(emulator::Collective::kMma, {a[0], a[1], a[2], a[3], b0, b1});
  for (int i = 0; i < 4; ++i) {
    const unsigned row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
    for (unsigned k = 0; k < 16; ++k) {
      const uint32_t left = lanes[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2];
      const uint32_t right = lanes[column * 4 + k % 8 / 2][4 + k / 8];
      c[i] += __uint_as_float(Half(left, k) << 16) * __uint_as_float(Half(right, k) << 16);
    }
  }
}

}  // namespace cohort::kernels::cuda
