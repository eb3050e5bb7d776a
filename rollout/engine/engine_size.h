#pragma once

#include "cohort/v1/job.pb.h"
#include "model/policy/model.h"
#include "rollout/scheduler/scheduler.h"

namespace cohort {

// The batch and the cache for a job, within `memory` bytes and no larger than it can use.
// `prompt_tokens` is the longest prompt known. Fails, with the setting to lower, if one sample
// cannot run to its end.
absl::StatusOr<Scheduler::Options> SizeEngine(const Model& model, const v1::JobSpec& spec,
                                              int prompt_tokens, int64_t memory);

}  // namespace cohort
