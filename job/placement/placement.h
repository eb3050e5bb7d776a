#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/placement/cost_model.h"
#include "job/placement/options.h"
#include "runtime/machine/gpus.h"

namespace cohort {

// The device of each process on one machine. Without workers, the first learner also generates.
struct Placement {
  std::vector<std::string> learners;
  std::vector<std::string> workers;

  // How many processes use this device.
  int Sharing(const std::string& device) const;
};

// `choose` splits a number of GPUs, and is asked only where the options leave the split open.
// Cards that are too old are left out.
absl::StatusOr<Placement> Place(const LayoutOptions& layout, const std::string& device,
                                const Gpus& gpus,
                                const std::function<absl::StatusOr<Split>(int gpus)>& choose);

// For a job that trains without samples: every GPU learns. There are workers only if they are asked
// for and the job `generates` in its evaluations.
absl::StatusOr<Placement> PlaceLearners(LayoutOptions layout, const std::string& device,
                                        const Gpus& gpus, bool generates);

}  // namespace cohort
