#pragma once

#include <map>
#include <string>

#include "absl/strings/string_view.h"

namespace cohort {

// Gives any bytes to a parser, uses the result, and returns whether the parser took them. Ends the
// process if the result breaks the parser's contract, or if a refusal is not an input error.
using Feed = bool (*)(absl::string_view bytes);

// By the name of the folder in seeds/ that holds valid inputs.
const std::map<std::string, Feed>& Parsers();

}  // namespace cohort
