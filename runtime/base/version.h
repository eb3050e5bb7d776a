#pragma once

#include <string>
#include <string_view>

namespace cohort {

std::string_view Version();

// 13000 is "13.0", and 22809 is "2.28.9".
std::string CudaName(int version);
std::string NcclName(int version);

}  // namespace cohort
