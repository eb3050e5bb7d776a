#include "cli/job_server_flags.h"

namespace cohort {

void AddJobServerFlags(Command& command, JobServerOptions& options) {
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
}

}  // namespace cohort
