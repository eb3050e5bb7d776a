#pragma once

#include "absl/status/statusor.h"
#include "job/placement/choices.h"

namespace cohort {

enum class Rows {
  kSample,  // Enough to predict times. Memory may be underestimated.
  kAll,     // As the job itself measures them.
};

// The plan for a job on such cards. Loads no weights.
absl::StatusOr<CostModel> PlanJob(const v1::JobSpec& spec, const Card& card, Rows rows,
                                  const Efficiency& efficiency = {});

// How to use `gpus` of those. It reads all rows only where memory is tight.
absl::StatusOr<Decision> DecideForJob(const v1::JobSpec& spec, const Card& card, int gpus,
                                      bool only_colocated);

}  // namespace cohort
