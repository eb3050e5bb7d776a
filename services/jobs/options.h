#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "runtime/base/job_control.h"
#include "runtime/rpc/access.h"

namespace cohort {

namespace v1 {
class Job;
}

// Trains one job on a thread of its own, going on from its checkpoint if it has one. The result is:
//   OK           the job is done.
//   kCancelled   it stopped on request, with a checkpoint saved.
//   NoRoom       it cannot run beside the others, and waits until one of them ends.
//   kAborted     the group of ranks is broken. The job waits for the restarted service.
//   any other    the job failed, and the service goes on.
using JobRunner = std::function<absl::Status(const v1::Job&, JobControl&)>;

// What the operator lets a submitted job use.
struct AdmissionOptions {
  std::filesystem::path data_root;
  std::vector<std::string> model_folders;  // Read-only. A model may be named relative to one.
  std::vector<std::string> rewards;        // Each is HOST:PORT or a whole URL.
  bool python_rewards = false;
  bool no_hub_models = false;
  bool private_hub = false;
  std::vector<std::filesystem::path> secrets;  // Files that no user's job may read.
};

struct JobLimits {
  int unfinished_jobs = 1000;
  // A job fails once the service has died under it this often with no checkpoint in between.
  int crashes = 5;
  // For each client address, with bursts of twice as many.
  int requests_per_second = 200;
  // Watches and downloads under way.
  int streams = 256;
  int concurrent_jobs = 8;

  // For each user who has none of their own. 0 is no limit.
  int running_jobs_per_user = 0;
  int queued_jobs_per_user = 0;
  double job_hours = 0;
  double job_gib = 0;
  // How long a finished job's events are kept. 0 is for ever.
  double event_days = 0;
};

struct JobServerOptions {
  std::filesystem::path state_dir;
  AdmissionOptions admission;
  JobLimits limits;
  ServerAccess access;  // That of the server which the API is on.
};

}  // namespace cohort
