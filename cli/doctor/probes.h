#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "cohort/v1/machine.pb.h"
#include "runtime/machine/rank_environment.h"

// The readings that need LibTorch. A failure is itself a reading.
namespace cohort {

// The versions of the LibTorch and NCCL that this process has loaded.
void ReadLibraries(v1::SoftwareReading& software);

// A line for each of the main libraries, for --version.
std::string LibraryVersions();

// The indexes of the GPUs that can be measured: Cohort runs on them, and they have room.
std::vector<int> MeasurableGpus(const v1::MachineReadings& machine);

// Times products and copies on each, reads its link and clocks meanwhile, and checks the kernels.
// Takes a few seconds.
void MeasureGpus(v1::MachineReadings& machine);

// Times an all-reduce and a broadcast over the GPUs of all the doctors that were launched together,
// or over their CPUs if one has no GPU. `place` is this doctor's among them.
//
// Each rank is a child process, so that one that hangs can be killed. `rank_command` must call
// TimeCollectiveRank with the place that FindRank gives it.
v1::CollectiveReading TimeCollectives(const v1::MachineReadings& machine,
                                      const RankEnvironment& place,
                                      const std::vector<std::string>& rank_command,
                                      absl::Duration timeout);
absl::Status TimeCollectiveRank(const RankEnvironment& place, absl::Duration timeout);

}  // namespace cohort
