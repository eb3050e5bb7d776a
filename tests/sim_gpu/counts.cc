#include "tests/sim_gpu/counts.h"

#include <cxxabi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <memory>

#include "tests/sim_gpu/machine.h"

namespace sim_gpu {
namespace {

const pid_t first_process = ::getpid();  // A forked child has nothing of its own to report.

__attribute__((destructor)) void Report() {
  if (::getpid() != first_process) return;
  const auto lock = Lock();
  const Counts& counts = TheCounts();
  if (counts.launched.Launches() == 0) return;
  std::ofstream file(SharedPath(std::to_string(::getpid()) + ".json"));
  file << "{\"launches\": " << counts.launched.Launches()
       << ", \"launches_in_graphs\": " << counts.launches_in_graphs
       << ", \"graph_launches\": " << counts.graph_launches << ", \"graphs\": " << counts.graphs
       << ", \"host_waits\": " << counts.host_waits << ", \"product_flops\": " << std::fixed
       << counts.launched.product_flops << ", \"pinned_bytes\": " << counts.pinned_bytes
       << ", \"nccl_calls\": " << counts.launched.nccl_calls << ", \"kernels\": {";
  const char* separator = "";
  for (const auto& [kernel, calls] : counts.launched.kernels) {
    file << separator << "\"" << kernel->name << "\": " << calls;
    separator = ", ";
  }
  file << "}, \"effort\": {";
  separator = "";
  for (const auto& [kind, effort] : counts.efforts) {
    file << separator << "\"" << kind << " flops\": " << effort.flops << ", \"" << kind
         << " bytes\": " << effort.bytes;
    separator = ", ";
  }
  file << "}}\n";
}

}  // namespace

const Kernel& Kernel::Named(const std::string& name) {
  const auto lock = Lock();
  const auto [entry, is_new] = Lasting<std::map<std::string, Kernel>>().try_emplace(name);
  if (is_new) {
    entry->second = {name, SettingMatches("FAULT", name), SettingMatches("WRONG", name),
                     SettingMatches("SLOW", name)};
  }
  return entry->second;
}

void Tally::Add(const Tally& other) {
  for (const auto& [kernel, calls] : other.kernels) kernels[kernel] += calls;
  product_flops += other.product_flops;
  nccl_calls += other.nccl_calls;
}

int64_t Tally::Launches() const {
  int64_t launches = 0;
  for (const auto& [kernel, calls] : kernels) launches += calls;
  return launches;
}

void Counts::Add(const std::string& kind, Effort effort) {
  efforts[kind].flops += effort.flops;
  efforts[kind].bytes += effort.bytes;
}

Counts& TheCounts() { return Lasting<Counts>(); }

std::string Demangle(const char* symbol) {
  const std::unique_ptr<char, void (*)(void*)> plain(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  return plain == nullptr ? symbol : plain.get();
}

}  // namespace sim_gpu

// Cohort leaves without running destructors.
extern "C" void _Exit(int code) noexcept {
  sim_gpu::Report();
  while (true) ::syscall(SYS_exit_group, code);
}
