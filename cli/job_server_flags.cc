#include "cli/job_server_flags.h"

#include "runtime/base/status.h"
#include "services/jobs/users_file.h"

namespace cohort {

void AddJobServerFlags(Command& command, JobServerFlags& flags) {
  JobServerOptions& options = flags.options;
  AdmissionOptions& admission = options.admission;
  command.Add("--state-dir", &options.state_dir, "The folder that holds the queue");
  command.Add("--data-root", &admission.data_root,
              "The folder where a job's paths start, and which they cannot leave");
  command.Add("--model-dir", &admission.model_folders,
              "A folder of models that jobs may read. May be repeated", {.value_name = "PATH"});
  command.Add("--no-hub-models", &admission.no_hub_models, "Refuse jobs that name a hub model");
  command.Add("--allow-private-hub", &admission.private_hub,
              "Let jobs read private hub models and datasets with this process's token");
  command.Add("--allow-reward", &admission.rewards,
              "A reward server that jobs may call, as HOST:PORT or a URL. May be repeated",
              {.value_name = "ADDRESS"});
  command.Add("--allow-python-rewards", &admission.python_rewards,
              "Let jobs run Python code with this process's rights");

  JobLimits& limits = options.limits;
  command.Add("--max-jobs", &limits.unfinished_jobs, "The most unfinished jobs",
              {.range = {1, 100'000}});
  command.Add("--max-crashes", &limits.crashes,
              "A job fails once the service dies under it this often between two checkpoints",
              {.range = {1, 100'000}});
  command.Add("--max-requests-per-second", &limits.requests_per_second,
              "The most calls of the job API from one address", {.range = {1, 100'000}});
  command.Add("--max-streams", &limits.streams,
              "The most watches and downloads of one user at once", {.range = {1, 10'000}});
  AddConcurrencyFlag(command, limits);
  command.Add("--max-running-jobs-per-user", &limits.running_jobs_per_user,
              "A user's further jobs wait. 0 is no limit", {.range = {0, 100'000}});
  command.Add("--max-queued-jobs-per-user", &limits.queued_jobs_per_user,
              "A user's further jobs are refused. 0 is no limit", {.range = {0, 100'000}});
  command.Add("--max-job-hours", &limits.job_hours,
              "A job that has run this long saves and fails. 0 is no limit", {.range = {0, 1e9}});
  command.Add("--max-job-gib", &limits.job_gib,
              "A job whose output is larger saves and fails. 0 is no limit", {.range = {0, 1e9}});
  command.Add("--keep-events-days", &limits.event_days,
              "Delete a finished job's events after this long. 0 keeps them", {.range = {0, 1e5}});
  command.Add("--users", &flags.users, "A file of named users, read again whenever it changes");
}

void AddConcurrencyFlag(Command& command, JobLimits& limits) {
  command.Add("--max-concurrent-jobs", &limits.concurrent_jobs,
              "The most jobs on one base model that run at once, as far as memory allows",
              {.range = {1, 64}});
}

absl::StatusOr<JobServerOptions> JobServerFlags::Complete(const AccessFlags& flags,
                                                          const std::string& listen) const {
  JobServerOptions completed = options;
  ASSIGN_OR_RETURN(completed.access, flags.Server(listen));
  completed.admission.secrets = flags.secrets();
  if (users.empty()) return completed;
  completed.admission.secrets.push_back(users);
  ASSIGN_OR_RETURN(const auto file, UsersFile::Open(users, completed.access.token));
  completed.access.users = [file] { return file->Get(); };
  return completed;
}

}  // namespace cohort
