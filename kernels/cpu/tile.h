#pragma once

#include "kernels/cpu/panels.h"

// The innermost product: some rows times one panel.
namespace cohort::kernels::cpu {

struct Tile {
  Rows left;  // [rows, words]. Its type is the panel's.
  const Word* panel;
  int panel_stride = kPanelWidth;
  int rows, columns, words;
  float* sums;  // [rows, columns rounded up to kColumnStep]
  int sums_stride;
  bool adds = false;  // The product is finished first, so that no float32 sum grows long.
  // The panel comes from memory, and what lies behind it is wanted next. That is fetched meanwhile.
  bool streams = false;
};

// oneDNN takes tiles in steps of so many rows and words.
inline constexpr int kTileStep = 16;

// oneDNN takes large tiles, and all that suit AMX. The rest, which wait for memory or have shapes
// that would not recur, go to a loop that needs no compiling.
void Multiply(Tile tile);

// A thread calls this after its last tile of an op.
void EndTiles();

}  // namespace cohort::kernels::cpu
