#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"

namespace cohort {

inline constexpr int kMostSweepRuns = 256;

// One point of a sweep's grid.
struct SweepRun {
  // Names the job after its point, and gives it a folder inside the one that it has, if any.
  void Name(v1::JobSpec& job) const;

  std::vector<std::string> overrides;  // Each is key=value.
};

// Every combination of the values, with the last axis changing fastest. An axis is key=a,b,c. A
// comma within brackets, braces or quotes belongs to its value.
absl::StatusOr<std::vector<SweepRun>> ExpandSweep(const std::vector<std::string>& axes);

}  // namespace cohort
