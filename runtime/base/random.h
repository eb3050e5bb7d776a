#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define COHORT_HOST_DEVICE __host__ __device__
#else
#define COHORT_HOST_DEVICE
#endif

// Counter-based random numbers. A draw is a pure function of what it is for, so that it does not
// depend on which process makes it, or when. Changing these functions changes every seeded run.
namespace cohort {

// SplitMix64's finaliser, a bijection.
COHORT_HOST_DEVICE constexpr uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// 64 random bits for `counter` under `key`. They also serve as the key of a narrower stream.
COHORT_HOST_DEVICE constexpr uint64_t Derive(uint64_t key, uint64_t counter) {
  return Mix(key + (counter + 1) * 0x9E3779B97F4A7C15);
}

// The uses of a job's seed. Their streams are independent.
enum class Stream : uint64_t { kShuffle, kSampling, kEvaluation, kDropout, kAdapterInit };

template <typename... Counters>
constexpr uint64_t RandomKey(uint64_t seed, Stream stream, Counters... counters) {
  uint64_t key = Derive(Mix(seed), static_cast<uint64_t>(stream));
  ((key = Derive(key, static_cast<uint64_t>(counters))), ...);
  return key;
}

}  // namespace cohort
