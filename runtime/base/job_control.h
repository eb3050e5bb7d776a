#pragma once

#include <functional>

#include "runtime/base/path_policy.h"

namespace cohort {

namespace v1 {
class JobEvent;
class Usage;
}  // namespace v1

// Ties a running job to whoever started it. The functions are called on the job's thread.
struct JobControl {
  // Polled often. Once it is true, the job saves a checkpoint and ends with kCancelled.
  std::function<bool()> stop_requested = [] { return false; };
  std::function<void(const v1::JobEvent&)> report = [](const v1::JobEvent&) {};
  // For the paths that only the dataset reveals: globbed files and images.
  PathPolicy paths;
  // Told what the job has used since the last call.
  std::function<void(const v1::Usage&)> charge = [](const v1::Usage&) {};
  // Its claim on the learners' time, against those of the other jobs.
  std::function<double()> weight = [] { return 1.0; };
  // Called once the learners and the workers have found room for the job.
  std::function<void()> loaded = [] {};
  // Where the job's Python code prints, or -1 for this process's standard error.
  int python_output_fd = -1;
};

}  // namespace cohort
