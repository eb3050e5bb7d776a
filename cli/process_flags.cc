#include "cli/process_flags.h"

#include "job/file/sweep.h"
#include "runtime/base/status.h"

namespace cohort {

void AddDeviceFlags(Command& command, ProcessOptions& options) {
  command.Add("--device", &options.device, "auto, cpu, cuda or cuda:N", {.value_name = "DEVICE"});
  command.Add("--threads", &options.threads, "CPU threads for each process. 0 shares the CPUs out",
              {.range = {0, 1024}, .environment = "COHORT_THREADS"});
  command.Add("--kernels", &options.kernels, "Cohort's own kernels, or their plain ATen twins",
              {.choices = {"fused", "reference"}});
  command.Add("--gpu-memory-gib", &options.gpu_memory_gib,
              "The most GPU memory for each process's tensors. 0 is no limit",
              {.range = {0, 1 << 20}});
}

void AddProcessFlags(Command& command, ProcessOptions& options) {
  AddDeviceFlags(command, options);
  command.Add("--heartbeat-timeout", &options.heartbeat_seconds,
              "Seconds of silence after which another process counts as lost",
              {.range = {1, 86400}});
  command.Add("--profile-folder", &options.profile_folder, "Set by the leader, for `cohort bench`",
              {.hidden = true});
  command.Add("--cpu-board", &options.cpu_board, "Set by the leader, for its CPU processes",
              {.range = {-1, INT32_MAX}, .hidden = true});
}

void AddLocalClusterFlags(Command& command, ProcessOptions& process, LayoutOptions& layout) {
  AddProcessFlags(command, process);
  command.Add("--learners", &layout.learners,
              "The number of learners, each of tensor_parallel_size processes",
              {.range = {1, 1024}});
  command.Add("--workers", &layout.workers,
              "The number of rollout workers. With 0, the learner's process generates",
              {.range = {0, 1024}});
  command.Add("--colocate", &layout.colocate, "Every learner also generates, in turns");
  command.Add("--learner-gpus", &layout.learner_gpus, "A GPU for each learner rank, as in 0,1");
  command.Add("--rollout-gpus", &layout.rollout_gpus, "A GPU for each rollout worker, as in 2,3");
}

void AddSetFlag(Command& command, std::vector<std::string>& overrides) {
  command.Add("--set", &overrides, "Change a setting of the job. May be repeated",
              {.value_name = "KEY=VALUE"});
}

void AddSweepFlag(Command& command, std::vector<std::string>& axes) {
  command.Add("--sweep", &axes, "A job for each value. Repeated, one for each combination",
              {.value_name = "KEY=A,B"});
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
  command.Add("--python", &python, "The interpreter for Python rewards, or set COHORT_PYTHON",
              {.value_name = "PATH"});
}

}  // namespace cohort
