#pragma once

#include <string>
#include <string_view>

namespace cohort {

std::string_view Version();

// What messages call a peer that does not say which release it runs.
inline constexpr const char* kUnnamedReleases = "0.2.0 or earlier";

// 13000 is "13.0", and 22809 is "2.28.9".
std::string CudaName(int version);
std::string NcclName(int version);

}  // namespace cohort
