#pragma once

#include <optional>

#include "absl/strings/string_view.h"
#include "rewards/builtins/number.h"

// Both take linear time.
namespace cohort {

// The number that a text gives as its answer: the one after its last "####" or in its last box,
// whichever comes later, or else in its <answer> tag, or else its last. Empty if what stands there
// is more than a number, such as 3\sqrt{2}, 2x, y > 8 or 1,2,3.
std::optional<Number> FinalNumber(absl::string_view text);

// The same, but a number that nothing marks must be the only one of the last line.
std::optional<Number> ReferenceNumber(absl::string_view text);

}  // namespace cohort
