#pragma once

#include <optional>

#include "absl/strings/string_view.h"
#include "rollout/rewards/number.h"

// Finding and comparing answers to maths problems. Everything here takes linear time.
namespace cohort {

// The number that a text gives as its answer: the first after its last "####", or else the one in
// its last box or <answer> tag, or else its last.
std::optional<Number> FinalNumber(absl::string_view text);

// What the last \boxed{} or \fbox{} holds. Empty if there is none, or it is never closed.
std::optional<absl::string_view> LastBox(absl::string_view text);

// Whether two LaTeX answers are the same but for spacing, units and the spelling of numbers. It
// does no algebra: 1+x and x+1 differ.
bool SameLatex(absl::string_view a, absl::string_view b);

}  // namespace cohort
