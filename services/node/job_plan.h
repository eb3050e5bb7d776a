#pragma once

#include "absl/status/statusor.h"
#include "services/plan/plan.h"

namespace cohort {

// The plan for a completed job, from its model's config and a sample of its rows. Loads no weights.
absl::StatusOr<Plan> PlanJob(const v1::JobSpec& job, const Card& card,
                             const Efficiency& efficiency = {});

}  // namespace cohort
