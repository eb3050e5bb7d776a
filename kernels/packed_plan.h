#pragma once

#include <vector>

#include "kernels/packed_attention.h"

namespace cohort::kernels {

// The segments as the GPU reads them: int32 tensors on the plan's device.
struct PackedTables {
  at::Tensor blocks;  // [blocks, the fields of cuda::TokenBlock]
  at::Tensor tokens;  // [tokens, the fields of cuda::PackedToken]

  // Flash attention takes one sequence of keys for each segment, with a copy of its prefix.
  at::Tensor query_starts, key_starts;  // [segments + 1]
  at::Tensor key_rows;                  // The row that each key copies. Undefined if none repeats.
  int most_queries = 0, most_keys = 0;
  bool suits_flash = false;
};

struct PackedPlan {
  std::vector<Segment> segments;
  int tokens = 0;
  PackedTables tables;
};

}  // namespace cohort::kernels
