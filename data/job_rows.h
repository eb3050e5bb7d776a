#pragma once

#include "cohort/v1/job.pb.h"
#include "data/example.h"
#include "data/readers/dataset.h"

namespace cohort {

RowLayout LayoutOf(const v1::JobSpec& spec);

inline bool SkipsBadRows(const v1::JobSpec& spec) { return spec.dataset().on_bad_row() == "skip"; }

// Downloads the job's hub datasets, and sets their revisions to commits. A job that names no
// revision keeps that of `before`, the job that it resumes, which may be null.
absl::Status PinDatasets(v1::JobSpec& spec, const v1::JobSpec* before,
                         const std::function<bool()>& cancelled);

// A job's training or held-out rows, as they are written. Having none is an error.
absl::StatusOr<Dataset> OpenRows(const v1::JobSpec& spec, bool held_out, const PathPolicy& policy);

}  // namespace cohort
