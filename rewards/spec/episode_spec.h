#pragma once

#include "absl/status/status.h"
#include "cohort/v1/job.pb.h"

namespace cohort {

// For a job that was completed, where `tools` brings an `environment` with it.
inline bool HasEpisodes(const v1::JobSpec& job) { return job.has_environment() || job.has_agent(); }

// Whether more than its row decides an episode's prompt.
inline bool HasOpenPrompts(const v1::JobSpec& job) {
  return job.has_agent() || job.environment().source_case() != v1::EnvironmentSpec::SOURCE_NOT_SET;
}

// How many tokens an episode's prompt may have, if its row's has `row_tokens`.
inline int LongestEpisodePrompt(const v1::JobSpec& job, int row_tokens) {
  constexpr int kRoomBeyondRow = 4096;
  return job.max_prompt_length() > 0 ? job.max_prompt_length() : row_tokens + kRoomBeyondRow;
}

// How to reach the environment's server, in the form that a reward's has.
v1::RewardSpec ServerOf(const v1::EnvironmentSpec& environment);

// Validates tools, environment and agent, fills in their defaults, and adds the reward that the
// last two give. Idempotent.
absl::Status NormalizeEpisodes(v1::JobSpec& job);

}  // namespace cohort
