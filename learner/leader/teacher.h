#pragma once

#include "learner/leader/resolve.h"

// Makes sure that a job's teacher can score the policy's tokens. Without one, these do nothing.
namespace cohort {

// Fills in the teacher's parts of a job that is resolved but for them. Reads no weights.
absl::Status ResolveTeacher(ResolvedJob& job, const v1::JobSpec* before,
                            const std::function<bool()>& cancelled);

// Fails if the rows are too long for it.
absl::Status CheckTeacherReads(const ResolvedJob& job, const v1::RowSizes& rows);

// Fails if its adapter was trained on other weights than those that were loaded.
absl::Status CheckTeachersBase(const ResolvedJob& job, uint64_t loaded_fingerprint);

}  // namespace cohort
