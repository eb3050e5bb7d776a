#pragma once

#include <functional>

#include "cohort/v1/job.pb.h"
#include "cohort/v1/prompt.pb.h"
#include "data/row_scan.h"

// The largest prompts and images of a job, which its memory is planned for.
namespace cohort {

// Raises the maxima of `sizes` to cover these rows. The means are those of the first scan.
void CoverRows(const RowScan& scan, v1::RowSizes& sizes);

// The same for any row that max_prompt_length allows, if it is set.
void CoverPromptLimit(const PromptSource& source, const v1::JobSpec& spec, v1::RowSizes& sizes);

// Whether the rows are so many that max_prompt_length, being set, stands in for reading them all.
bool LimitStandsForRows(const PromptSource& source, const v1::JobSpec& spec);

// Covers every good row of the source. `announce` gets a line for the user if that will take long.
absl::Status CoverAllRows(const PromptSource& source, const v1::JobSpec& spec,
                          const std::function<bool()>& cancelled,
                          const std::function<void(const std::string&)>& announce,
                          v1::RowSizes& sizes);

}  // namespace cohort
