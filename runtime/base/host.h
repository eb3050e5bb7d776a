#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <string>

// What this process has of the machine that it runs on.
namespace cohort {

// With the limits of every control group above the process, as Docker, Kubernetes or Slurm set
// them.
struct HostLimits {
  int cores = 0;         // In the affinity mask.
  double cpu_quota = 0;  // In cores. 0 is none.
  int64_t memory_bytes = 0;
  int64_t available_memory_bytes = 0;
};

// /proc and /sys are looked up under `root`.
HostLimits ReadHostLimits(const std::filesystem::path& root = "/");

int UsableCpus();
// For work that runs ahead of the model, such as decoding images.
int HelperThreads();

std::string HostName();

// True only for a literal loopback address. Looks no name up.
bool IsLoopbackHost(const std::string& host);

// The first of the variables that is set and not empty.
std::string EnvironmentVariable(std::initializer_list<const char*> names,
                                std::string fallback = "");

}  // namespace cohort
