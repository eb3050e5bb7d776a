#pragma once

#include <functional>

#include "absl/status/status.h"
#include "cohort/v1/job_service.pb.h"
#include "runtime/base/path_policy.h"

namespace cohort {

using SendChunk = std::function<absl::Status(const v1::FileChunk&)>;

// Sends the files of a job's result or, before it has one, of its newest checkpoint's adapter.
absl::Status SendAdapter(const v1::Job& job, const PathPolicy& policy, const SendChunk& send);

}  // namespace cohort
