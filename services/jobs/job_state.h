#pragma once

#include <string>

#include "absl/strings/ascii.h"
#include "cohort/v1/job_service.pb.h"

namespace cohort {

inline bool IsFinished(v1::Job::State state) {
  return state == v1::Job::CANCELLED || state == v1::Job::SUCCEEDED || state == v1::Job::FAILED;
}

// As in "queued".
inline std::string StateName(v1::Job::State state) {
  return absl::AsciiStrToLower(v1::Job::State_Name(state));
}

}  // namespace cohort
