#pragma once

#include "rewards/builtins/builtins.h"

namespace cohort {

// Gives the share of the reference's fields that an answer's last JSON object has right.
absl::StatusOr<Grader> JsonFieldsGrader(const Json& reference);

}  // namespace cohort
