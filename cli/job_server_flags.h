#pragma once

#include "cli/command.h"
#include "services/jobs/options.h"

namespace cohort {

// --state-dir, --data-root, what jobs may use, and the limits. None is marked as required, since
// only the leader needs them; JobServer::Open names one that is missing.
void AddJobServerFlags(Command& command, JobServerOptions& options);

}  // namespace cohort
