#include "tests/sim_gpu/emulator/simt.h"

#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <vector>

namespace cohort::kernels::emulator {
namespace {

constexpr int kWarp = 32;
constexpr int kMostThreads = 1024;
constexpr unsigned kMostGridRows = 65535;
constexpr size_t kMostSharedBytes = 99 << 10;  // Compute capability 8.6, 8.9 and 12.
constexpr size_t kStackBytes = 128 << 10;
constexpr size_t kChunk = 16;
constexpr unsigned char kPoison = 0xFF;  // NaN as float32 and as bfloat16.

enum class State { kInWarpSync, kInBlockSync, kDone };

struct Copy {
  void* to;
  const void* from;
  size_t group;
};

// swapcontext makes a system call, so it only enters each stack once. After that, jumps switch.
struct Thread {
  std::unique_ptr<char[]> stack;
  jmp_buf start, resume;
  bool has_started;
  State state;
  Collective collective;
  size_t exchanges, groups;
  std::vector<Copy> copies;
};

Thread threads[kMostThreads];
Thread* running = nullptr;
jmp_buf scheduler;
const std::function<void()>* current_kernel = nullptr;
const char* failure = nullptr;
bool is_downwards = false;

alignas(128) unsigned char shared_memory[kMostSharedBytes + 1024];
size_t shared_size = 0;

// A lane may make its next offer while others still read the last ones, so two sets take turns.
Offers offers[2];

void Suspend(State state) {
  running->state = state;
  if (_setjmp(running->resume) == 0) _longjmp(scheduler, 1);
}

void ThreadMain() {
  if (_setjmp(running->start) == 0) _longjmp(scheduler, 1);
  (*current_kernel)();
  if (!running->copies.empty()) Fail("a thread ended with a copy in flight");
  Suspend(State::kDone);
}

void CreateStack(Thread& thread) {
  thread.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = thread.stack.get(), .ss_size = kStackBytes};
  makecontext(&context, ThreadMain, 0);
  running = &thread;
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

void Resume(int index) {
  running = &threads[index];
  threadIdx.x = index;
  if (_setjmp(scheduler) == 0) _longjmp(running->has_started ? running->resume : running->start, 1);
  running->has_started = true;
  if (failure != nullptr) throw std::runtime_error(failure);
}

int InTurn(int i, int count) { return is_downwards ? count - 1 - i : i; }

State RunWarp(int first) {
  const Thread& leader = threads[first];
  do {
    for (int i = 0; i < kWarp; ++i) Resume(first + InTurn(i, kWarp));
    for (int i = 1; i < kWarp; ++i) {
      const Thread& lane = threads[first + i];
      if (lane.state != leader.state ||
          (lane.state == State::kInWarpSync && lane.collective != leader.collective)) {
        throw std::runtime_error("the lanes of a warp wait for different things");
      }
    }
  } while (leader.state == State::kInWarpSync);
  return leader.state;
}

void RunBlock(int count) {
  unsigned char* const beyond = shared_memory + shared_size;
  const size_t guard = sizeof(shared_memory) - kMostSharedBytes;
  std::memset(shared_memory, kPoison, shared_size + guard);
  for (int i = 0; i < count; ++i) {
    threads[i].has_started = false;
    threads[i].exchanges = threads[i].groups = 0;
    threads[i].copies.clear();
  }
  const int warps = count / kWarp;
  for (int done = 0; done < warps;) {
    for (int i = 0; i < warps; ++i) done += RunWarp(InTurn(i, warps) * kWarp) == State::kDone;
    if (done > 0 && done < warps) throw std::runtime_error("a warp ended before a block's barrier");
  }
  if (std::count(beyond, beyond + guard, kPoison) != guard) {
    throw std::runtime_error("a block wrote past its shared memory");
  }
}

}  // namespace

void RunGrid(Dim3 grid, int count, size_t shared_bytes, const std::function<void()>& kernel) {
  if (count <= 0 || count > kMostThreads || count % kWarp != 0 || grid.y > kMostGridRows ||
      grid.z != 1 || shared_bytes > kMostSharedBytes) {
    throw std::runtime_error("the launch is beyond a GPU's limits");
  }
  for (int i = 0; i < count; ++i) {
    if (!threads[i].stack) CreateStack(threads[i]);
  }
  current_kernel = &kernel;
  failure = nullptr;
  shared_size = shared_bytes;
  blockDim = count;
  static bool is_reversed = false;
  is_reversed = !is_reversed;
  for (unsigned y = 0; y < grid.y; ++y) {
    for (unsigned x = 0; x < grid.x; ++x) {
      blockIdx = is_reversed ? Dim3(grid.x - 1 - x, grid.y - 1 - y, 0) : Dim3(x, y, 0);
      is_downwards = (x + y) % 2 == 1;
      RunBlock(count);
    }
  }
}

void Fail(const char* reason) {
  failure = reason;
  _longjmp(scheduler, 1);
}

void* SharedMemory() { return shared_memory; }

void CheckSharedChunk(const void* pointer) {
  const size_t offset = static_cast<const unsigned char*>(pointer) - shared_memory;
  if (offset % kChunk != 0 || offset >= shared_size || offset + kChunk > shared_size) {
    Fail("a shared address is misaligned or out of range");
  }
}

void SyncBlock() { Suspend(State::kInBlockSync); }

const Offers& Exchange(Collective kind, const Offer& offer) {
  Offers& all = offers[running->exchanges++ % 2];
  all[threadIdx.x % kWarp] = offer;
  running->collective = kind;
  Suspend(State::kInWarpSync);
  return all;
}

void StartCopy(void* shared, const void* global) {
  CheckSharedChunk(shared);
  if (reinterpret_cast<uintptr_t>(global) % kChunk != 0) Fail("a copy's source is misaligned");
  std::memset(shared, kPoison, kChunk);
  running->copies.push_back({shared, global, running->groups});
}

void CommitCopies() { ++running->groups; }

void FinishCopies(size_t groups_left) {
  std::erase_if(running->copies, [&](const Copy& copy) {
    if (copy.group + groups_left >= running->groups) return false;
    copy.from ? std::memcpy(copy.to, copy.from, kChunk) : std::memset(copy.to, 0, kChunk);
    return true;
  });
}

}  // namespace cohort::kernels::emulator
