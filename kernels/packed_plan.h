#pragma once

#include <vector>

#include "kernels/packed_attention.h"

namespace cohort::kernels {

struct PackedPlan {
  std::vector<Segment> segments;
  int tokens = 0;
};

}  // namespace cohort::kernels
