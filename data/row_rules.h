#pragma once

#include <functional>
#include <string>

#include "data/prompt_source.h"

namespace cohort {

// The version of the rules by which rows become tokens, which a run records. It was 0 before
// release 0.3.0. Raise it with any change that gives a row other tokens or targets.
inline constexpr int kRowRules = 1;

// For a run that began under rules 0: why it would now train on other tokens, or empty if not.
// It reads the rows up to the first that would. `cancelled` must be set.
absl::StatusOr<std::string> ChangeSinceFirstRules(const PromptSource& rows, const v1::JobSpec& spec,
                                                  const fs::path& model_folder,
                                                  const std::function<bool()>& cancelled);

}  // namespace cohort
