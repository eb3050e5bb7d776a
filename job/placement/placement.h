#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/placement/cost_model.h"
#include "job/placement/options.h"
#include "runtime/machine/gpus.h"

namespace cohort {

// The device of each process on one machine. Without workers and without `colocated`, the first
// learner also generates.
struct Placement {
  std::vector<std::string> learners;
  std::vector<std::string> workers;
  int shards = 1;  // So many neighbours in a list hold one copy of the model.
  bool colocated = false;

  // How many processes use this device.
  int Sharing(const std::string& device) const;
};

// `choose` splits a number of GPUs, and is asked only where the options leave the split open.
// Cards that are too old are left out. A job that trains without samples has workers only if they
// are asked for and its evaluations generate.
absl::StatusOr<Placement> Place(LayoutOptions layout, const v1::JobSpec& job,
                                const std::string& device, const Gpus& gpus,
                                const std::function<absl::StatusOr<Split>(int gpus)>& choose);

}  // namespace cohort
