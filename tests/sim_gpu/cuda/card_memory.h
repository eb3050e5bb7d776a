#pragma once

#include <cstdint>

// How full each card is, over all the processes that share a folder. Its file "memory" starts with
// each card's peak.
namespace sim_gpu {

int64_t FreeBytes(int device);
bool TakeBytes(int device, int64_t bytes);
void ReturnBytes(int device, int64_t bytes);

}  // namespace sim_gpu
