#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"
#include "job/file/document.h"

namespace cohort {

struct BoundJob {
  // Says where the setting was written that an error starts with, as in "job.yaml line 3: ...".
  absl::Status Locate(const absl::Status& status) const;

  v1::JobSpec job;
  std::string file_name;
  std::map<std::string, int> lines;  // By paths such as rewards[0].weight.
};

// Copies a document into a job by reflection. The error lists every unknown key and every value of
// the wrong type, so that a config from another trainer takes one pass to fix.
absl::StatusOr<BoundJob> BindJob(const Node& document, absl::string_view file_name);

}  // namespace cohort
