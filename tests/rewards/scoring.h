#pragma once

#include <google/protobuf/text_format.h>

#include <string>

#include "cohort/v1/job.pb.h"
#include "runtime/base/status.h"

namespace cohort {

// A job from protobuf's text format, with a completion limit of 100 unless it gives one.
inline v1::JobSpec JobFrom(const std::string& text) {
  v1::JobSpec job;
  COHORT_CHECK(google::protobuf::TextFormat::ParseFromString(text, &job));
  if (!job.has_max_completion_length()) job.set_max_completion_length(100);
  return job;
}

}  // namespace cohort
