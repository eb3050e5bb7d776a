#pragma once

#include <c10/core/Device.h>

#include "absl/status/status.h"
#include "job/memory/footprint.h"

namespace cohort {

// Compares the kernels that this process will run for the job with their twins, at the model's
// sizes. An error names each kernel that differs, and the card. COHORT_SKIP_KERNEL_CHECK=1 skips
// it.
// With `shared`, it also covers what the jobs that join this one may use.
absl::Status CheckJobKernels(c10::Device gpu, const ModelConfig& model, const v1::JobSpec& job,
                             const ProcessKind& process, bool shared = false);

}  // namespace cohort
