#pragma once

#include <string_view>

namespace cohort {

std::string_view Version();

}  // namespace cohort
