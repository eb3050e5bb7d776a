#pragma once

#include <string>
#include <vector>

#include "job/placement/cost_model.h"

// Which way to spread a job over a number of GPUs.
namespace cohort {

struct Choice {
  Split split;
  absl::Status fits;
  int64_t least_bytes = 0;  // On the fullest GPU.
  Prediction time;          // Only if it fits.
};

// For each number of shards that the job allows: colocated, and the best split into learners and
// workers. A job that does not give tensor_parallel_size is split only within a node.
std::vector<Choice> ListChoices(const CostModel& plan, int gpus);

struct Decision {
  Choice choice;
  std::string reason;
};

// The fastest that fits. If none does, an input error that names the setting to change.
absl::StatusOr<Decision> Choose(const CostModel& plan, int gpus, bool only_colocated = false);

// As in "2 learners and 1 worker, split 2 ways".
std::string Describe(Split split);

}  // namespace cohort
