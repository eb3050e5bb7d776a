#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "kernels/cuda/calls.h"

// Launches, shared memory and all inline PTX, for sm_80 and newer. Whatever is added here needs a
// counterpart in tests/sim_gpu/emulator/hardware.h.
namespace cohort::kernels::cuda {
namespace {

void Check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the next caller would be blamed.
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(error) +
                           ", at the launch of one of Cohort's kernels");
}

// An empty grid does nothing.
template <typename Call>
void Launch(void (*kernel)(Call), dim3 grid, int threads, size_t shared_bytes, Stream stream,
            Call call) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  // The limit without this counts static shared memory too, which the compiler may add.
  if (shared_bytes >= 48 * 1024) {
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
  void* arguments[] = {&call};
  Check(cudaLaunchKernel(kernel, grid, dim3(threads), arguments, shared_bytes, stream));
}

// The start of the block's shared memory.
template <typename T>
__device__ __forceinline__ T* Shared() {
  extern __shared__ __align__(128) unsigned char shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ float Exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Rounds to nearest even. The instruction's first operand goes to the high half.
__device__ __forceinline__ uint32_t PackBf16(float low, float high) {
  uint32_t result;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
}

// Of two pairs of bfloat16. It keeps subnormal numbers. Before sm_90 there is no plain product.
__device__ __forceinline__ uint32_t MultiplyBf16(uint32_t a, uint32_t b) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(0x80008000));
  return result;
}

// Starts a copy of 16 bytes. Unless `is_wanted`, it reads nothing and writes zeros.
__device__ __forceinline__ void CopyAsync(void* shared, const void* global, bool is_wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(SharedAddress(shared)), "l"(global), "r"(is_wanted ? 16 : 0)
               : "memory");
}

// Makes a group, which may be empty, of the copies that this thread has started since the last.
__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" : : : "memory");
}

// Waits for all but this thread's newest kPending groups. Other threads' copies need a barrier too.
template <int kPending>
__device__ __forceinline__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// Loads four 8 x 8 matrices of 16-bit values. Lane i points to row i % 8 of matrix i / 8, and gets
// from each matrix the two values at row i / 4, columns 2 * (i % 4) and the next.
__device__ __forceinline__ void LoadMatrices(uint32_t (&out)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(SharedAddress(shared))
               : "memory");
}

__device__ __forceinline__ void LoadMatricesTransposed(uint32_t (&out)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(SharedAddress(shared))
               : "memory");
}

// Transposes one such matrix in the warp's registers.
__device__ __forceinline__ uint32_t TransposeMatrix(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

// c: [16, 8] float32 += a: [16, 16] times b: [16, 8], both bfloat16, spread over the warp.
__device__ __forceinline__ void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace
}  // namespace cohort::kernels::cuda
