#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/machine.pb.h"

namespace cohort {

// The doctor's checks that run nothing on a GPU, for a service to call as it starts. Each problem
// is logged as a warning, but where no GPU could work (the driver is too old, CUDA cannot start, or
// the build has no code for any card) the result is an input error.
//
// With `use_gpus` false, GPUs are not looked at. `folders` are those that will be written to. The
// readings are what Monitor::Options::machine and NominalCard take.
absl::StatusOr<v1::MachineReadings> QuickChecks(bool use_gpus,
                                                const std::vector<std::filesystem::path>& folders);

// The judging half of QuickChecks.
absl::Status ReportQuickChecks(const v1::MachineReadings& machine);

}  // namespace cohort
