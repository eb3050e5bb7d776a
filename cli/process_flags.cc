#include "cli/process_flags.h"

#include "job/file/sweep.h"
#include "runtime/base/status.h"

namespace cohort {

void AddDeviceFlags(Command& command, ProcessOptions& options) {
  command.Option("--device", &options.device, "auto, cpu, cuda or cuda:N").ValueName("DEVICE");
  command
      .Option("--threads", &options.threads, "CPU threads for each process. 0 shares the CPUs out")
      .Environment("COHORT_THREADS")
      .Between(0, 1024);
  command.Option("--kernels", &options.kernels, "Cohort's own kernels, or their plain ATen twins")
      .OneOf({"fused", "reference"});
  command
      .Option("--gpu-memory-gib", &options.gpu_memory_gib,
              "The most GPU memory for each process's tensors. 0 is no limit")
      .Between(0, 1 << 20);
}

void AddProcessFlags(Command& command, ProcessOptions& options) {
  AddDeviceFlags(command, options);
  command
      .Option("--heartbeat-timeout", &options.heartbeat_seconds,
              "Seconds of silence after which another process counts as lost")
      .Between(1, 86400);
}

void AddLocalClusterFlags(Command& command, ProcessOptions& process, LayoutOptions& layout) {
  AddProcessFlags(command, process);
  command
      .Option("--learners", &layout.learners,
              "The number of learners, each of tensor_parallel_size processes")
      .Between(1, 1024);
  command
      .Option("--workers", &layout.workers,
              "The number of rollout workers. With 0, the learner's process generates")
      .Between(0, 1024);
  command.Flag("--colocate", &layout.colocate, "Every learner also generates, in turns");
  command.Option("--learner-gpus", &layout.learner_gpus, "A GPU for each learner rank, as in 0,1");
  command.Option("--rollout-gpus", &layout.rollout_gpus,
                 "A GPU for each rollout worker, as in 2,3");
}

void AddSetFlag(Command& command, std::vector<std::string>& overrides) {
  command.Option("--set", &overrides, "Change a setting of the job. May be repeated")
      .ValueName("KEY=VALUE");
}

void AddSweepFlag(Command& command, std::vector<std::string>& axes) {
  command.Option("--sweep", &axes, "A job for each value. Repeated, one for each combination")
      .ValueName("KEY=A,B");
}

absl::StatusOr<std::vector<v1::JobSpec>> ReadSweep(JobReader read,
                                                   const std::filesystem::path& file,
                                                   const std::vector<std::string>& overrides,
                                                   const std::vector<std::string>& axes) {
  ASSIGN_OR_RETURN(const std::vector<SweepRun> runs, ExpandSweep(axes));
  std::vector<v1::JobSpec> jobs;
  for (const SweepRun& run : runs) {
    std::vector<std::string> all = overrides;
    all.insert(all.end(), run.overrides.begin(), run.overrides.end());
    ASSIGN_OR_RETURN(jobs.emplace_back(), read(file, all));
    if (!axes.empty()) run.Name(jobs.back());
  }
  return jobs;
}

void AddPythonFlag(Command& command, std::string& python) {
  command.Option("--python", &python, "The interpreter for Python rewards, or set COHORT_PYTHON")
      .ValueName("PATH");
}

}  // namespace cohort
