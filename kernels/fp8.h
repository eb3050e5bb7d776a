#pragma once

#include <cstdint>

#include "runtime/base/random.h"

// How one token's key or value in one head becomes e4m3 codes, on every device.
//
// A number is its code, times a power of two for the head, times 1 + step / 16 for its block of
// columns. Each block takes the step that rounds it best, and a key's columns count by the squares
// of that token's queries. With one scale for the head, SmolLM2's log-probs move twice as far.
namespace cohort::kernels {

inline constexpr int kFp8Steps = 16;
inline constexpr int kFp8Vector = 8;  // The numbers that are encoded at once.
inline constexpr int kFp8HeadMultiple = 32;

// Keys cause most of the error, so their blocks are shorter.
COHORT_HOST_DEVICE constexpr int Fp8Block(bool is_key) { return is_key ? 8 : 16; }

// A head's factors: the power's exponent as float32 has it, and then the steps, two in each byte
// with the first in its low bits.
COHORT_HOST_DEVICE constexpr int Fp8FactorBytes(int dim, bool is_key) {
  return 1 + dim / Fp8Block(is_key) / 2;
}

// Of a key and a value together.
constexpr int Fp8HeadBytes(int dim) {
  return 2 * dim + Fp8FactorBytes(dim, true) + Fp8FactorBytes(dim, false);
}

COHORT_HOST_DEVICE inline uint32_t BitsOf(float x) { return __builtin_bit_cast(uint32_t, x); }
COHORT_HOST_DEVICE inline float FloatOf(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Orders magnitudes, with NaN above all.
COHORT_HOST_DEVICE inline uint32_t MagnitudeOf(float x) { return BitsOf(x) & 0x7FFFFFFF; }

inline constexpr int kLeastFp8Exponent = 27;

// The least that takes `largest`, a MagnitudeOf, to e4m3's 448 or below. If that is not finite,
// neither is the power.
COHORT_HOST_DEVICE inline uint32_t Fp8Exponent(uint32_t largest) {
  if (largest >= 0x7F800000) return 0xFF;
  const int exponent = static_cast<int>((largest + 0x1FFFFF) >> 23) - 8;
  return exponent < kLeastFp8Exponent ? kLeastFp8Exponent : exponent;
}

COHORT_HOST_DEVICE inline float Fp8Power(uint32_t exponent) { return FloatOf(exponent << 23); }
COHORT_HOST_DEVICE inline float Fp8Factor(int step) { return 1 + step * (1.f / kFp8Steps); }

// What a step would cost numbers that are divided by their power. Subnormal codes are too small to
// matter here.
COHORT_HOST_DEVICE inline float Fp8Error(const float (&x)[kFp8Vector],
                                         const float (&weights)[kFp8Vector], int step) {
  const float factor = Fp8Factor(step), inverse = 1 / factor;
  float sum = 0;
  for (int i = 0; i < kFp8Vector; ++i) {
    const float error = x[i] - factor * FloatOf((BitsOf(x[i] * inverse) + 0x80000) & 0xFFF00000);
    sum += weights[i] * error * error;
  }
  return sum;
}

template <typename Error>
COHORT_HOST_DEVICE int BestFp8Step(Error error_of) {
  int best = 0;
  float least = 0;
  for (int step = 0; step < kFp8Steps; ++step) {
    const float error = error_of(step);
    if (step > 0 && !(error < least)) continue;
    best = step;
    least = error;
  }
  return best;
}

// The nearest codes, the first in the low bits. At 2^-120 of its size, a float32 has e4m3's
// exponent, and its subnormal numbers too.
COHORT_HOST_DEVICE inline uint64_t Fp8Codes(const float (&x)[kFp8Vector], int step) {
  const float inverse = 1 / Fp8Factor(step);
  uint64_t codes = 0;
  for (int i = 0; i < kFp8Vector; ++i) {
    const uint32_t size = MagnitudeOf(x[i] * inverse * 0x1p-120f);
    const uint32_t code = (size + 0x7FFFF + (size >> 20 & 1)) >> 20 & 0x7F;
    codes |= uint64_t{code | (BitsOf(x[i]) >> 24 & 0x80)} << 8 * i;
  }
  return codes;
}

COHORT_HOST_DEVICE inline float Fp8Value(uint32_t code) {
  return FloatOf((code & 0x80) << 24 | (code & 0x7F) << 20) * 0x1p120f;
}

// What the code in that column of a head is multiplied by.
COHORT_HOST_DEVICE inline float Fp8ScaleAt(const uint8_t* factors, bool is_key, int column) {
  const int block = column / Fp8Block(is_key);
  return Fp8Power(factors[0]) * Fp8Factor(factors[1 + block / 2] >> block % 2 * 4 & 15);
}

}  // namespace cohort::kernels
