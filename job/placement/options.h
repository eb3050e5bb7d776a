#pragma once

#include <string>
#include <vector>

namespace cohort {

// What every process that holds a model can be told.
struct ProcessOptions {
  std::string device = "auto";
  int threads = 0;  // 0 is this process's share of the CPUs.
  std::string kernels = "fused";
  double gpu_memory_gib = 0;  // 0 is no limit.
  double heartbeat_seconds = 30;
  std::string profile_folder;  // Empty unless it is profiled.
  int cpu_board = -1;  // The number of a CpuBoard, by which `threads` changes as the job runs.
};

// How a command that starts its own processes spreads them.
struct LayoutOptions {
  int learners = -1;  // -1 leaves the choice open.
  int workers = -1;   // With 0, a worker runs in the learner's process.
  std::vector<int> learner_gpus;
  std::vector<int> rollout_gpus;
  bool colocate = false;
};

}  // namespace cohort
