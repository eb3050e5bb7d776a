#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "rewards/reward.h"

namespace cohort {

// `spec` is one of the job's normalised rewards.
absl::StatusOr<std::unique_ptr<Reward>> MakeBuiltin(const v1::JobSpec& job,
                                                    const v1::RewardSpec& spec);

// Whether a built-in that has a column can read the row's reference answer.
absl::Status CheckReference(const v1::RewardSpec& spec, const v1::Prompt& prompt);

}  // namespace cohort
