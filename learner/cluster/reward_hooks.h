#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"
#include "cohort/v1/prompt.pb.h"

namespace cohort {

// A job's rewards, ready for use. Servers that were started for them run for as long as this lives.
struct RunningRewards {
  // The job as the workers get it, which holds secrets.
  std::shared_ptr<const v1::JobSpec> workers_job;
  // Fails with kInvalidArgument for a row that a reward cannot score. Thread-safe.
  std::function<absl::Status(const v1::Prompt&)> check_row;
  // Of each Python reward, by its name.
  std::map<std::string, uint64_t> code_checksums;
};

// How the leader gets them, since their code belongs to the workers' side.
using StartRewards = std::function<absl::StatusOr<RunningRewards>(
    const v1::JobSpec&, const std::function<bool()>& cancelled)>;

}  // namespace cohort
