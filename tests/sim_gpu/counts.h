#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "tests/sim_gpu/effort/effort.h"

// What a process asked of its cards. It leaves these in PID.json as it exits.
namespace sim_gpu {

// A kernel, or a library's call that counts as one. There is one object for each name.
struct Kernel {
  static const Kernel& Named(const std::string& name);

  std::string name;
  // Whether the settings FAULT, WRONG and SLOW name it.
  bool faults = false, is_wrong = false, is_slow = false;
};

// Of the process, or of one graph.
struct Tally {
  void Add(const Tally& other);
  int64_t Launches() const;

  std::map<const Kernel*, int64_t> kernels;
  double product_flops = 0;
  int64_t nccl_calls = 0;
};

struct Counts {
  void Add(const std::string& kind, Effort effort);

  Tally launched;
  std::map<std::string, Effort> efforts;
  int64_t launches_in_graphs = 0, graph_launches = 0, graphs = 0, host_waits = 0;
  int64_t pinned_bytes = 0;  // All that were ever taken.
};

Counts& TheCounts();

std::string Demangle(const char* symbol);

}  // namespace sim_gpu
