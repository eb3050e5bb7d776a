#pragma once

#include <string>

#include "runtime/base/json_fwd.h"

namespace cohort {

// Empty if its schema has none.
std::string NameOfTool(const Json& tool);

// The part of `tools` that has this function's name and parameters, or null.
const Json* FindFunction(const Json& tools, const std::string& name);

// Gives each text among a call's arguments the type that the function's schema names, if it spells
// a value of that type. `are_bare` is for a syntax that writes all values as text, without quotes.
Json TypedArguments(Json arguments, const Json* function, bool are_bare);

}  // namespace cohort
