#pragma once

#include "absl/status/status.h"
#include "cohort/v1/job.pb.h"

// The defaults and the rules of a job's settings, apart from its rewards.
namespace cohort {

// Also rewrites the spellings that TRL and PEFT accept, such as target_modules: 'q_proj,v_proj'.
void FillDefaults(v1::JobSpec& job);

// For a job with its defaults filled in. An error starts with the path of the setting.
absl::Status Validate(const v1::JobSpec& job);

}  // namespace cohort
