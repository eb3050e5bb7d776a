#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "cohort/v1/prompt.pb.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

// The value at a dotted path, such as reward_model.ground_truth, in a row's columns. A number in
// the path indexes a list, and a name in another case counts. A missing or null value is an error
// that holds no row's text.
absl::StatusOr<Json> ReadColumn(const v1::Prompt& prompt, absl::string_view path);

// As ReadColumn, but null is a value.
absl::StatusOr<Json> FindColumn(const v1::Prompt& prompt, absl::string_view path);

// A string as it is, and any other value as JSON.
std::string AsText(const Json& value);

}  // namespace cohort
