#pragma once

#include "services/jobs/job_store.h"

// How what happens to a job changes its record.
namespace cohort {

google::protobuf::Timestamp TimestampNow();

void SetState(v1::Job& job, v1::Job::State state);
void Fail(v1::Job& job, const absl::Status& error);
void Apply(const v1::JobEvent& event, StoredJob& stored);

}  // namespace cohort
