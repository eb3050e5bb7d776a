#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"

namespace cohort {

// What a real worker learns by loading the job's model.
struct ModelFacts {
  uint64_t fingerprint = 0;
  int64_t adapter_size = 0;
};

absl::StatusOr<ModelFacts> LoadModelFacts(const v1::JobSpec& spec);

// Serves one job as a worker does, on a connection of its own and with a Gloo link for the adapter,
// but with made-up samples of full length, which all get the same reward. It takes as long over
// them as generating `rate` tokens a second would, or with 0 no time.
absl::Status SimulateWorker(const std::string& learner, const std::string& name,
                            const ModelFacts& model, double rate);

}  // namespace cohort
