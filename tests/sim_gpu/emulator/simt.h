#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

// Runs a CUDA kernel's threads as coroutines on one CPU thread, a block at a time.
//
// The schedule is as unfair as CUDA allows: a lane runs until it must wait for its warp, and a warp
// until it must wait for its block, upwards in one block and downwards in the next. Blocks run
// backwards in every other launch. Shared memory
// starts as NaN, and so does the target of a copy until its thread waits for it. So a missing
// barrier or wait gives a wrong result.
namespace cohort::kernels::emulator {

struct Dim3 {
  Dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

inline Dim3 threadIdx, blockIdx, blockDim;

// Throws if the smallest supported GPU would refuse the launch, or if a thread calls Fail.
void RunGrid(Dim3 grid, int threads, size_t shared_bytes, const std::function<void()>& kernel);

// The rest is for the running thread.

[[noreturn]] void Fail(const char* reason);

void* SharedMemory();
// Fails unless these 16 bytes are aligned and inside the block's shared memory.
void CheckSharedChunk(const void* pointer);

void SyncBlock();

enum class Collective { kSync, kShuffle, kLoadMatrices, kMma };
using Offer = std::array<uint32_t, 6>;
using Offers = std::array<Offer, 32>;

// Waits until the whole warp is in the same kind of collective, and returns each lane's offer.
const Offers& Exchange(Collective kind, const Offer& offer);

// Copies of 16 bytes. A null source gives zeros.
void StartCopy(void* shared, const void* global);
void CommitCopies();
void FinishCopies(size_t groups_left);

}  // namespace cohort::kernels::emulator
