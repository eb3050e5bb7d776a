#pragma once

#include "cli/access_flags.h"
#include "cli/command.h"
#include "services/jobs/options.h"

namespace cohort {

struct JobServerFlags {
  // Adds who may connect to `listen`.
  absl::StatusOr<JobServerOptions> Complete(const AccessFlags& flags,
                                            const std::string& listen) const;

  JobServerOptions options;
  std::filesystem::path users;
};

void AddConcurrencyFlag(Command& command, JobLimits& limits);

// --state-dir, --data-root, what jobs may use, and the limits. None is marked as required, since
// only the leader needs them; JobServer::Open names one that is missing.
void AddJobServerFlags(Command& command, JobServerFlags& flags);

}  // namespace cohort
