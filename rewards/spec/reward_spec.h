#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace cohort {

namespace v1 {
class JobSpec;
class RewardSpec;
}  // namespace v1

// Validates the job's rewards, and fills in each one's unique name, weight and defaults. It is
// idempotent, and reads max_completion_length, so give that its default first.
absl::Status NormalizeRewards(v1::JobSpec& job);

// The same for one reward, but for its name.
absl::Status NormalizeReward(v1::RewardSpec& reward, int max_completion_length);

// The two halves of a RewardSpec's `python`.
struct PythonTarget {
  static PythonTarget Parse(absl::string_view text);

  // Otherwise `source` is a module to import, and no path.
  bool is_file() const { return source.ends_with(".py"); }

  std::string source;
  std::string function;
};

}  // namespace cohort
