#pragma once

#include <string>

#include "cohort/v1/job_service.pb.h"
#include "services/jobs/options.h"

// A job's events are its owner's. The service's log is the operator's, and holds no row's text.
namespace cohort {

// A job's warning or error, without the words of a reward, a tool or an environment, which
// may quote a row. RewardFailures puts those last.
std::string ForOperator(const std::string& message);

// Runs a job with its phases and warnings logged, and with what its Python code prints as events.
absl::Status RunForOwner(const JobRunner& runner, const v1::Job& job, JobControl control);

}  // namespace cohort
