#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace google::protobuf {
class Descriptor;
}

// What to tell someone who wrote a setting that Cohort does not have.
namespace cohort {

// For `key` inside `message`, which is at `prefix` (empty, or such as "lora."). Gives what to use
// in place of a setting of TRL or PEFT, or where the key belongs, or the nearest key.
std::string ExplainUnknownKey(absl::string_view prefix, absl::string_view key,
                              const google::protobuf::Descriptor& message);

// A sentence with a space before it, if other trainers accept this wrong value. Otherwise empty.
std::string HintOnValue(absl::string_view path, absl::string_view value);

// Whether a setting of TRL or PEFT that Cohort lacks has a value that describes Cohort too. `value`
// is in lower case, with true, false and null for their other spellings.
bool SaysWhatCohortDoes(absl::string_view path, absl::string_view value);

}  // namespace cohort
