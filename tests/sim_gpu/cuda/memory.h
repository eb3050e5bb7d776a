#pragma once

#include <string>

namespace sim_gpu {

// New and freed memory is filled with NaN, up to this much of each block.
inline constexpr size_t kMostPoisonedBytes = 64 << 20;

// The device whose range of addresses holds this one, or -1 for the host.
int DeviceOf(const void* address);
bool IsPinned(const void* address);
// Faults, and returns false, unless this is in one of the current device's allocations.
bool RequireOnDevice(const void* address, const std::string& user);

}  // namespace sim_gpu
