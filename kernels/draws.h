#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/base/random.h"

// How keys become tokens and dropout masks, on every device. A change here changes seeded runs.
namespace cohort::kernels {

// Sampling is Gumbel-max in two levels: first a block of ids, by its log-sum-exp plus noise, then
// an id inside that block, by its score plus noise. This is exact and needs few random numbers.
// Unlike an inverse CDF, it changes its answer only when rounding overturns a near tie.
inline constexpr int kSampleBlock = 512;
inline constexpr uint64_t kBlockNoise = 0;  // Derive(key, this) is the key of the blocks' noise.
inline constexpr uint64_t kTokenNoise = 1;

// A uniform number near 0 makes the large noise that lets a rare token win, so that is where the
// 40 bits go: floats are dense there.
inline constexpr int kUniformBits = 40;
inline constexpr float kUniformStep = 0x1p-40f;
inline constexpr float kLargestUniform = 1 - 0x1p-24f;

COHORT_HOST_DEVICE inline float Gumbel(uint64_t key, int counter) {
  const uint64_t bits = Derive(key, counter) >> (64 - kUniformBits) | 1;
  return -logf(-log1pf(-fminf(static_cast<float>(bits) * kUniformStep, kLargestUniform)));
}

// Derive(Derive(key, salt), column / 4) holds 16 bits for each of four columns, lowest first. A
// column is dropped if its bits are under the threshold.
inline constexpr int kDropoutBits = 16;
inline constexpr int kDropoutsPerDraw = 64 / kDropoutBits;

inline uint32_t DropoutThreshold(float probability) {
  return std::lround(probability * (1 << kDropoutBits));
}

COHORT_HOST_DEVICE inline bool IsKept(uint64_t draw, int column, uint32_t threshold) {
  return static_cast<uint16_t>(draw >> (column % kDropoutsPerDraw * kDropoutBits)) >= threshold;
}

}  // namespace cohort::kernels
