#pragma once

#include "cohort/v1/job_service.pb.h"

namespace cohort {

// A line for each job. One without a run_name is named by the settings that set it apart.
void PrintJobTable(const v1::ListJobsResponse& list);

}  // namespace cohort
