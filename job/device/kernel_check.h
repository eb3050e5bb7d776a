#pragma once

#include <c10/core/Device.h>

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "job/memory/footprint.h"
#include "kernels/choices.h"
#include "kernels/self_check.h"

namespace cohort {

// What selects the kernels that this process will run for the job: one for each size of head, with
// the first layer's first. With `shared`, they also cover what the jobs that join it may use.
std::vector<kernels::KernelShapes> KernelShapesOf(const ModelConfig& model, const v1::JobSpec& job,
                                                  const ProcessKind& process, bool shared = false);

// Compares those kernels with their twins, and returns the usual choices without the libraries that
// fail. An error names each of Cohort's own that differs, and the card.
// COHORT_SKIP_KERNEL_CHECK=1 skips it.
absl::StatusOr<kernels::Choices> CheckJobKernels(c10::Device gpu,
                                                 std::span<const kernels::KernelShapes> shapes);

}  // namespace cohort
