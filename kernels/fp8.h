#pragma once

#include <cstdint>

#include "runtime/base/random.h"

// How a head's keys and values become e4m3 codes, on every device.
//
// A value is its code times its head's scale, which takes the largest to e4m3's largest. That alone
// leaves SmolLM2's logprob_gap_exp at 1.05, nearly all of it from the keys. So each block of a key
// also has a factor of 1 + step / 16, the one of sixteen that rounds it best. It halves the gap.
namespace cohort::kernels {

inline constexpr int kFp8Block = 8;
inline constexpr int kFp8Steps = 16;
// A byte has the steps of two blocks, the first in its low bits.
inline constexpr int kFp8ValuesPerStepByte = 2 * kFp8Block;
inline constexpr float kLargestFp8 = 448;
inline constexpr float kLeastFp8Scale = 0x1p-100f;

// Of one token's key and value in one head: their codes, two bfloat16 scales and the key's steps.
constexpr int Fp8HeadBytes(int dim) { return 2 * dim + 4 + dim / kFp8ValuesPerStepByte; }

COHORT_HOST_DEVICE inline uint32_t BitsOf(float x) { return __builtin_bit_cast(uint32_t, x); }
COHORT_HOST_DEVICE inline float FloatOf(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Orders magnitudes, with NaN above all.
COHORT_HOST_DEVICE inline uint32_t MagnitudeOf(float x) { return BitsOf(x) & 0x7FFFFFFF; }

// Before it is rounded to bfloat16. `largest` is a MagnitudeOf.
COHORT_HOST_DEVICE inline float Fp8Scale(uint32_t largest) {
  const float scale = FloatOf(largest) / kLargestFp8;
  return scale < kLeastFp8Scale ? kLeastFp8Scale : scale;
}

COHORT_HOST_DEVICE inline float Fp8Factor(int step) { return 1 + step * (1.f / kFp8Steps); }

// For a block that is divided by its scale. Subnormal codes are too small to matter here.
COHORT_HOST_DEVICE inline int BestFp8Step(const float (&x)[kFp8Block]) {
  int best = 0;
  float least = 0;
  for (int step = 0; step < kFp8Steps; ++step) {
    const float factor = Fp8Factor(step), inverse = 1 / factor;
    float squares = 0;
    for (const float value : x) {
      const float rounded = FloatOf((BitsOf(value * inverse) + 0x80000) & 0xFFF00000);
      squares += (value - rounded * factor) * (value - rounded * factor);
    }
    if (step > 0 && !(squares < least)) continue;
    best = step;
    least = squares;
  }
  return best;
}

// The nearest codes, the first in the low bits. At 2^-120 of its size, a float32 has e4m3's
// exponent, and its subnormal numbers too.
COHORT_HOST_DEVICE inline uint64_t Fp8Codes(const float (&x)[kFp8Block], int step) {
  const float inverse = 1 / Fp8Factor(step);
  uint64_t codes = 0;
  for (int i = 0; i < kFp8Block; ++i) {
    const uint32_t size = MagnitudeOf(x[i] * inverse * 0x1p-120f);
    const uint32_t code = (size + 0x7FFFF + (size >> 20 & 1)) >> 20 & 0x7F;
    codes |= uint64_t{code | (BitsOf(x[i]) >> 24 & 0x80)} << 8 * i;
  }
  return codes;
}

COHORT_HOST_DEVICE inline float Fp8Value(uint32_t code) {
  return FloatOf((code & 0x80) << 24 | (code & 0x7F) << 20) * 0x1p120f;
}

// `steps` are those of one head.
COHORT_HOST_DEVICE inline float Fp8FactorAt(const uint8_t* steps, int column) {
  return Fp8Factor(steps[column / kFp8ValuesPerStepByte] >> column / kFp8Block % 2 * 4 & 15);
}

}  // namespace cohort::kernels
