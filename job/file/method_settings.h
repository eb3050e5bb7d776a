#pragma once

#include "absl/status/status.h"
#include "cohort/v1/job.pb.h"

// The defaults and the rules that depend on a job's method.
namespace cohort {

void FillMethodDefaults(v1::JobSpec& job);

absl::Status CheckMethod(const v1::JobSpec& job);

}  // namespace cohort
