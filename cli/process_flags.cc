#include "cli/process_flags.h"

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

void AddPythonFlag(Command& command, std::string& python) {
  command.Option("--python", &python, "The interpreter for Python rewards, or set COHORT_PYTHON")
      .ValueName("PATH");
}

}  // namespace cohort
