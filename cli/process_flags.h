#pragma once

#include "cli/command.h"
#include "job/placement/options.h"

namespace cohort {

// The flags of the commands that hold a model.
void AddDeviceFlags(Command& command, ProcessOptions& options);
// Those, and the flags of a process that works with others.
void AddProcessFlags(Command& command, ProcessOptions& options);
// The flags of those that start their own processes.
void AddLocalClusterFlags(Command& command, ProcessOptions& process, LayoutOptions& layout);
void AddSetFlag(Command& command, std::vector<std::string>& overrides);
void AddPythonFlag(Command& command, std::string& python);

}  // namespace cohort
