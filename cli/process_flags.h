#pragma once

#include "absl/status/statusor.h"
#include "cli/command.h"
#include "cohort/v1/job.pb.h"
#include "job/placement/options.h"

namespace cohort {

// The flags of the commands that hold a model.
void AddDeviceFlags(Command& command, ProcessOptions& options);
// Those, and the flags of a process that works with others.
void AddProcessFlags(Command& command, ProcessOptions& options);
// The flags of those that start their own processes.
void AddLocalClusterFlags(Command& command, ProcessOptions& process, LayoutOptions& layout);
void AddSetFlag(Command& command, std::vector<std::string>& overrides);
void AddSweepFlag(Command& command, std::vector<std::string>& axes);
// A job for each point of the grid, or without axes the one job. `read` is ReadJob or LoadJob.
using JobReader = absl::StatusOr<v1::JobSpec> (*)(const std::filesystem::path&,
                                                  const std::vector<std::string>&);
absl::StatusOr<std::vector<v1::JobSpec>> ReadSweep(JobReader read,
                                                   const std::filesystem::path& file,
                                                   const std::vector<std::string>& overrides,
                                                   const std::vector<std::string>& axes);
void AddPythonFlag(Command& command, std::string& python);

}  // namespace cohort
