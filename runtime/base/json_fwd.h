#pragma once

#include <nlohmann/json_fwd.hpp>

namespace cohort {

// Objects keep the order of their keys, as Python's dictionaries do. Looking a key up is linear.
using Json = nlohmann::ordered_json;

}  // namespace cohort
