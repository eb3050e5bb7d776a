#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

// runtime/base/random.h for int64 tensors, which wrap around as uint64_t does.
namespace cohort::kernels::reference {

// ATen's shift copies the sign bit; this one brings in zeros.
inline at::Tensor ShiftRight(const at::Tensor& x, int bits) {
  return x.bitwise_right_shift(bits).bitwise_and(static_cast<int64_t>(~uint64_t{0} >> bits));
}

// The two broadcast against each other.
inline at::Tensor Derive(const at::Tensor& keys, const at::Tensor& counters) {
  at::Tensor x = keys.add(counters.add(1).mul(static_cast<int64_t>(0x9E3779B97F4A7C15)));
  x = x.bitwise_xor(ShiftRight(x, 30)).mul(static_cast<int64_t>(0xBF58476D1CE4E5B9));
  x = x.bitwise_xor(ShiftRight(x, 27)).mul(static_cast<int64_t>(0x94D049BB133111EB));
  return x.bitwise_xor(ShiftRight(x, 31));
}

inline at::Tensor Derive(const at::Tensor& keys, uint64_t counter) {
  return Derive(keys, keys.new_full({}, static_cast<int64_t>(counter)));
}

}  // namespace cohort::kernels::reference
