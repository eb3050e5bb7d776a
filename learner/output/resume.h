#pragma once

#include "absl/status/status.h"
#include "cohort/v1/job.pb.h"

namespace cohort {

// Fails, with each difference, if `now` would change the maths of a run that began as `before`.
// Paths may differ, since files move: the model is known by its fingerprint.
absl::Status CheckResumable(const v1::JobSpec& before, const v1::JobSpec& now);

}  // namespace cohort
