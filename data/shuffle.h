#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "runtime/base/random.h"

namespace cohort {

// Where a random permutation of [0, size), chosen by `key`, sends `index`. It needs no table: a
// Feistel network permutes the next power of four, and is applied until the result is in range.
// Changing it changes the order of every seeded run.
constexpr int64_t Permute(int64_t index, int64_t size, uint64_t key) {
  constexpr int kRounds = 8;
  // A network over very few bits favours some permutations.
  const int half = std::max<int>(4, (std::bit_width(static_cast<uint64_t>(size - 1)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    uint64_t left = value >> half;
    uint64_t right = value & mask;
    for (int round = 0; round < kRounds; ++round) {
      left ^= Derive(Derive(key, round), right) & mask;
      std::swap(left, right);
    }
    value = left << half | right;
  } while (value >= static_cast<uint64_t>(size));
  return static_cast<int64_t>(value);
}

}  // namespace cohort
