#pragma once

#include "cohort/v1/job.pb.h"
#include "data/example.h"
#include "data/readers/dataset.h"

namespace cohort {

RowLayout LayoutOf(const v1::JobSpec& spec);

// A job's training or held-out rows, as they are written. Having none is an error.
absl::StatusOr<Dataset> OpenRows(const v1::JobSpec& spec, bool held_out, const PathPolicy& policy);

}  // namespace cohort
