#pragma once

#include <vector>

namespace cohort {

inline constexpr int kOldestArchitecture = 80;  // The first with bfloat16 tensor cores.

struct Gpus {
  int count = 0;
  std::vector<int> usable;  // The others are too old, as a card that only drives a display may be.
};

}  // namespace cohort
