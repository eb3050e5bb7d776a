#pragma once

#include <vector>

#include "kernels/delta_net.h"

namespace cohort::kernels {

// The chunks that are computed together. They are ordered by step and then by run, and the runs
// that have a chunk in one step are the first of those in the step before.
struct DeltaSlab {
  struct Step {
    int first = 0;
    int count = 0;
  };

  int chunks() const { return steps.back().first + steps.back().count; }
  int runs() const { return steps.front().count; }

  int length = 0;  // Of a chunk.
  std::vector<Step> steps;
  // All are int64 on the device. A fused plan has only these two, which are DeltaSlabCall's.
  at::Tensor table, starts;
  at::Tensor rows;      // [chunks, history + length]. Any row stands where a run has none.
  at::Tensor valid;     // [chunks, length]: 1 where the run has a row, else 0.
  at::Tensor places;    // The indexes of those ones,
  at::Tensor own_rows;  // and their rows.
  at::Tensor previous;  // For each chunk after the first step, the one before it.
  at::Tensor tails;     // [runs, history]: the indexes into `rows` of each run's last.
};

// Runs that advance side by side, the longest first.
struct DeltaBatch {
  std::vector<DeltaRun> runs;
  at::Tensor sources, targets;
  std::vector<DeltaSlab> slabs;
};

struct DeltaPlan {
  int tokens = 0;
  int history = 0;
  int slots = 1;
  bool fused = false;
  int slab_chunks = 0;
  std::vector<DeltaBatch> batches;  // Each comes after those whose targets it reads.
};

}  // namespace cohort::kernels
