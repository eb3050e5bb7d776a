#include "cli/job_server_flags.h"

#include "runtime/base/status.h"
#include "services/jobs/users_file.h"

namespace cohort {

void AddJobServerFlags(Command& command, JobServerFlags& flags) {
  JobServerOptions& options = flags.options;
  AdmissionOptions& admission = options.admission;
  command.Option("--state-dir", &options.state_dir, "The folder that holds the queue");
  command.Option("--data-root", &admission.data_root,
                 "The folder where a job's paths start, and which they cannot leave");
  command
      .Option("--model-dir", &admission.model_folders,
              "A folder of models that jobs may read. May be repeated")
      .ValueName("PATH");
  command.Flag("--no-hub-models", &admission.no_hub_models, "Refuse jobs that name a hub model");
  command
      .Option("--allow-reward", &admission.rewards,
              "A reward server that jobs may call, as HOST:PORT or a URL. May be repeated")
      .ValueName("ADDRESS");
  command.Flag("--allow-python-rewards", &admission.python_rewards,
               "Let jobs run Python code with this process's rights");

  JobLimits& limits = options.limits;
  command.Option("--max-jobs", &limits.unfinished_jobs, "The most unfinished jobs")
      .Between(1, 100'000);
  command
      .Option("--max-crashes", &limits.crashes,
              "A job fails once the service dies under it this often between two checkpoints")
      .Between(1, 100'000);
  command
      .Option("--max-requests-per-second", &limits.requests_per_second,
              "The most calls of the job API from one address")
      .Between(1, 100'000);
  command.Option("--max-streams", &limits.streams, "The most watches and downloads at once")
      .Between(1, 10'000);
  AddConcurrencyFlag(command, limits);
  command
      .Option("--max-running-jobs-per-user", &limits.running_jobs_per_user,
              "A user's further jobs wait. 0 is no limit")
      .Between(0, 100'000);
  command
      .Option("--max-queued-jobs-per-user", &limits.queued_jobs_per_user,
              "A user's further jobs are refused. 0 is no limit")
      .Between(0, 100'000);
  command
      .Option("--max-job-hours", &limits.job_hours,
              "A job that has run this long saves and fails. 0 is no limit")
      .Between(0, 1e9);
  command
      .Option("--max-job-gib", &limits.job_gib,
              "A job whose output is larger saves and fails. 0 is no limit")
      .Between(0, 1e9);
  command
      .Option("--keep-events-days", &limits.event_days,
              "Delete a finished job's events after this long. 0 keeps them")
      .Between(0, 1e5);
  command.Option("--users", &flags.users, "A file of named users, read again whenever it changes");
}

void AddConcurrencyFlag(Command& command, JobLimits& limits) {
  command
      .Option("--max-concurrent-jobs", &limits.concurrent_jobs,
              "The most jobs on one base model that run at once, as far as memory allows")
      .Between(1, 64);
}

absl::StatusOr<JobServerOptions> JobServerFlags::Complete(const AccessFlags& flags,
                                                          const std::string& listen) const {
  JobServerOptions completed = options;
  ASSIGN_OR_RETURN(completed.access, flags.Server(listen));
  completed.admission.secrets = flags.secrets();
  if (users.empty()) return completed;
  completed.admission.secrets.push_back(users);
  ASSIGN_OR_RETURN(const auto file, UsersFile::Open(users));
  completed.access.users = [file] { return file->Get(); };
  return completed;
}

}  // namespace cohort
