#pragma once

#include <c10/core/CPUAllocator.h>

#include <cstdint>

namespace cohort::kernels::cpu {

// A thread's scratch memory, aligned to cache lines. It only grows, and then loses its contents.
template <typename T>
class Buffer {
 public:
  T* Get(int64_t count) {
    if (count > count_) {
      memory_ = c10::GetDefaultCPUAllocator()->allocate(count * sizeof(T));
      count_ = count;
    }
    return static_cast<T*>(memory_.get());
  }

 private:
  c10::DataPtr memory_;
  int64_t count_ = 0;
};

}  // namespace cohort::kernels::cpu
