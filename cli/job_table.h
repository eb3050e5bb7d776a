#pragma once

#include "cohort/v1/job_service.pb.h"

namespace cohort {

// A line for each job. One without a run_name is named by the settings that set it apart.
void PrintJobTable(const v1::ListJobsResponse& list);

// The same for jobs that are to be compared, with their curves on one scale and the best first.
void PrintComparison(v1::ListJobsResponse list);

void PrintUsage(const v1::GetUsageResponse& usage);

}  // namespace cohort
