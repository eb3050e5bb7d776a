#pragma once

#include "kernels/cpu/tile.h"

// The product of the oneDNN inside LibTorch. It compiles a kernel for each shape and set of
// strides, which the calling thread keeps.
namespace cohort::kernels::cpu {

void MultiplyWithOneDnn(const Tile& tile);
// Before the thread runs other code that may use AMX.
void ReleaseOneDnn();

// Whether it reads panels of bfloat16 pairs here. Where it does not, LibTorch would take them for
// plain rows.
bool OneDnnMultipliesPairs();
bool OneDnnHasAmx();

}  // namespace cohort::kernels::cpu
