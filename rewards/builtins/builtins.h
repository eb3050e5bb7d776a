#pragma once

#include <functional>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "rewards/reward.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

// Scores an answer, from 0 to 1, against the reference that it was made for.
using Grader = std::function<double(absl::string_view answer)>;

struct BuiltinType {
  struct Completion;

  absl::string_view name;
  // One that compares answers with the row's column has this, and any other has `inspect`.
  absl::StatusOr<Grader> (*make_grader)(const Json& reference) = nullptr;
  double (*inspect)(const Completion&) = nullptr;
  bool compares_text = false;      // All of it, so that the reference may have a thought too.
  bool needs_model_files = false;  // For token ids, or the rendered prompt.
};

std::span<const BuiltinType> BuiltinTypes();
// Null for a name that is none.
const BuiltinType* FindBuiltin(absl::string_view name);

// `spec` is one of the job's normalised rewards.
absl::StatusOr<std::unique_ptr<Reward>> MakeBuiltin(const v1::JobSpec& job,
                                                    const v1::RewardSpec& spec);

// Whether a built-in that has a column can read the row's reference answer.
absl::Status CheckReference(const v1::RewardSpec& spec, const v1::Prompt& prompt);

}  // namespace cohort
