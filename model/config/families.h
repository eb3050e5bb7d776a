#pragma once

#include <string>

#include "runtime/base/json_fwd.h"

namespace cohort {

// What transformers assumes for each field of the decoder that config.json leaves out. Fields that
// start with "cohort_" stand for what it hard-codes in the family's modelling code. Throws
// ConfigError, with the list of families, for any other `model_type`.
Json FamilyDefaults(const std::string& model_type);

}  // namespace cohort
