#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

// The value at a dotted path, such as reward_model.ground_truth, in a Prompt's columns_json. A
// number in the path indexes a list. A missing or null value is an error that holds no row's text.
absl::StatusOr<Json> ReadColumn(absl::string_view columns_json, absl::string_view path);

// A string as it is, and any other value as JSON.
std::string AsText(const Json& value);

}  // namespace cohort
