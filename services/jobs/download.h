#pragma once

#include <functional>

#include "absl/status/status.h"
#include "cohort/v1/job_service.pb.h"
#include "runtime/base/files.h"
#include "runtime/base/path_policy.h"

namespace cohort {

using SendChunk = std::function<absl::Status(const v1::FileChunk&)>;

absl::Status SendFile(const File& file, const std::string& name, const SendChunk& send);

// Sends the files of a job's result or, before it has one, of its newest checkpoint's adapter.
absl::Status SendAdapter(const v1::Job& job, const PathPolicy& policy, const SendChunk& send);

}  // namespace cohort
