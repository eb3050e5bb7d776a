#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"
#include "cohort/v1/prompt.pb.h"

namespace cohort {

// What the leader needs of a job's rewards, whose code belongs to the workers' side.
struct RewardHooks {
  // Gets the rewards ready. Returns the job as the workers get it, which holds secrets. Servers
  // that were started for it run for as long as it is held.
  std::function<absl::StatusOr<std::shared_ptr<const v1::JobSpec>>(
      const v1::JobSpec&, const std::function<bool()>& cancelled)>
      start;
  // Fails with kInvalidArgument for a row that a reward cannot score. Thread-safe.
  std::function<absl::Status(const v1::JobSpec&, const v1::Prompt&)> check_row;
};

}  // namespace cohort
