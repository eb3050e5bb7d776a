// Copies and fills. Pinned memory is read and written when the stream gets there. Other host memory
// is read at once, and written before the call returns.

#include <cstring>
#include <random>

#include "tests/sim_gpu/cuda/memory.h"
#include "tests/sim_gpu/queue.h"

namespace sim_gpu {
namespace {

// Without values, a copy to the host gives zeros, and a single flag is true. Sampled ids must
// differ, or every group would be flat, so a larger copy into pinned memory gives int64s from 32
// to 95.
void MakeUpValues(void* host, size_t bytes) {
  std::memset(host, bytes == 1, bytes);
  if (bytes <= 16 || !IsPinned(host)) return;
  static std::minstd_rand random;
  for (size_t at = 0; at + 8 <= bytes; at += 8) {
    static_cast<char*>(host)[at] = static_cast<char>(32 + random() % 64);
  }
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t handle) {
  static const Kernel& copy = Kernel::Named("a copy");
  auto lock = Lock();
  Stream& stream = StreamOf(handle);
  const auto is_pageable = [&](const void* memory) {
    return HasValues() && DeviceOf(memory) < 0 && !IsPinned(memory) && stream.capture == nullptr;
  };
  if (!HasValues() && DeviceOf(to) < 0) MakeUpValues(to, bytes);
  if (DeviceOf(to) >= 0 && DeviceOf(from) < 0) NoteUpload(to, from, bytes);
  if (DeviceOf(to) >= 0 && DeviceOf(from) >= 0) AddEffort(handle, "other", {0, 2.0 * bytes});
  if (is_pageable(from)) {
    Enqueue(handle, copy, [to, staged = std::string(static_cast<const char*>(from), bytes)] {
      staged.copy(static_cast<char*>(to), staged.size());
    });
  } else {
    Enqueue(handle, copy, [=] { std::memmove(to, from, bytes); });
  }
  if (is_pageable(to)) {
    const Mark end = stream.End();
    lock.unlock();
    WaitFor(end);
  }
  return StickyError();
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (const cudaError_t error = (Lock(), CheckNoCapture("cudaMemcpy"))) return error;
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  static const Kernel& fill = Kernel::Named("a fill");
  const auto lock = Lock();
  Enqueue(stream, fill, [=] { std::memset(memory, value, bytes); });
  return StickyError();
}

cudaError_t cudaMemset(void* memory, int value, size_t bytes) {
  return cudaMemsetAsync(memory, value, bytes, nullptr);
}

}  // extern "C"
}  // namespace sim_gpu
