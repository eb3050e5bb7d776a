#pragma once

#include "absl/status/status.h"
#include "cohort/v1/job.pb.h"
#include "runtime/base/job_control.h"

namespace cohort {

class Cluster;
class OutputFolder;

// Runs a completed job to its end, from its newest checkpoint if it has one. Where it can, it saves
// a checkpoint before it fails. kCancelled means that it was asked to stop, and kAborted that the
// cluster is broken.
absl::Status TrainJob(Cluster& cluster, const v1::JobSpec& spec, OutputFolder& output,
                      const JobControl& control);

}  // namespace cohort
