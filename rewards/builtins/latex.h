#pragma once

#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "rewards/builtins/number.h"

// Reading and comparing answers to maths problems. Everything here takes linear time.
namespace cohort {

// What the last \boxed{} or \fbox{} that is not empty holds. An empty text if it is never closed.
std::optional<absl::string_view> LastBox(absl::string_view text);

// The value of a text that is one decimal, fraction or mixed number, but for a unit.
std::optional<Number> WholeNumber(absl::string_view latex);

// Whether two LaTeX answers are the same but for spacing, units and the spelling of numbers. It
// does no algebra: 1+x and x+1 differ.
bool SameLatex(absl::string_view a, absl::string_view b);

// Writes TeX's marks between thousands, ",\!" and "{,}" with any spaces, as bare commas.
std::string JoinThousands(absl::string_view text);

// Whether the word changes the number before it, as "million" and "pi" do.
bool ChangesNumber(absl::string_view word);

}  // namespace cohort
