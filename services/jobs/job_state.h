#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "cohort/v1/job_service.pb.h"

namespace cohort {

// In the trailing metadata of a call that was refused only for its haste: milliseconds to wait.
inline constexpr const char* kRetryAfterKey = "grpc-retry-pushback-ms";

inline bool IsFinished(v1::Job::State state) {
  return state == v1::Job::CANCELLED || state == v1::Job::SUCCEEDED || state == v1::Job::FAILED;
}

inline absl::Status NoSuchJob(const std::string& id) {
  return absl::NotFoundError("there is no job \"" + id + "\"");
}

// Its best held-out reward, or without one its best held-out loss. Null before an evaluation.
inline const v1::Point* BestOf(const v1::Job& job) {
  if (job.has_best_held_out_reward()) return &job.best_held_out_reward();
  return job.has_best_held_out_loss() ? &job.best_held_out_loss() : nullptr;
}

// As in "queued".
inline std::string StateName(v1::Job::State state) {
  return absl::AsciiStrToLower(v1::Job::State_Name(state));
}

}  // namespace cohort
