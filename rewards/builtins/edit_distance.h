#pragma once

#include "absl/strings/string_view.h"

namespace cohort {

// 1 minus the Levenshtein distance over the longer length, both in UTF-8 characters. Two empty
// texts give 1. It takes time of the order of the lengths' product over 64, and linear memory.
double EditSimilarity(absl::string_view a, absl::string_view b);

}  // namespace cohort
