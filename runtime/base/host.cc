#include "runtime/base/host.h"

#include <arpa/inet.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <optional>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "runtime/base/files.h"

namespace cohort {
namespace {

// The kernel's files report no size, so they are read as streams.
std::vector<std::string> Words(const fs::path& path) {
  std::vector<std::string> words;
  std::ifstream file(path);
  for (std::string word; file >> word;) words.push_back(word);
  return words;
}

// Empty for "max" and -1, which both mean no limit.
std::optional<int64_t> Number(const std::vector<std::string>& words, size_t index = 0) {
  int64_t value;
  if (index >= words.size() || !absl::SimpleAtoi(words[index], &value) || value < 0) return {};
  return value;
}

std::optional<int64_t> NumberAfter(const std::vector<std::string>& words, absl::string_view key) {
  return Number(words, std::find(words.begin(), words.end(), key) - words.begin() + 1);
}

// This process's control group and all above it, whose limits apply too. Version 2 has one tree,
// and version 1 a tree for each controller.
std::vector<fs::path> ControlGroups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> groups;
  for (const std::string& line : Words(root / "proc/self/cgroup")) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    fs::path group = root / "sys/fs/cgroup";
    if (!fields[1].empty()) {
      if (!absl::StrContains("," + fields[1] + ",", "," + controller + ",")) continue;
      group /= controller;
    }
    groups.push_back(group);
    for (const fs::path& part : fs::path(fields[2]).relative_path())
      groups.push_back(group /= part);
  }
  return groups;
}

void ReadCpu(const fs::path& root, HostLimits& host) {
  cpu_set_t cores;
  host.cores = sched_getaffinity(0, sizeof(cores), &cores) == 0
                   ? CPU_COUNT(&cores)
                   : static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  for (const fs::path& group : ControlGroups(root, "cpu")) {
    const std::vector<std::string> limit = Words(group / "cpu.max");
    const auto quota = limit.empty() ? Number(Words(group / "cpu.cfs_quota_us")) : Number(limit);
    const auto period =
        limit.empty() ? Number(Words(group / "cpu.cfs_period_us")) : Number(limit, 1);
    if (!quota || period.value_or(0) == 0) continue;
    const double share = static_cast<double>(*quota) / *period;
    if (host.cpu_quota == 0 || share < host.cpu_quota) host.cpu_quota = share;
  }
}

void ReadMemory(const fs::path& root, HostLimits& host) {
  const std::vector<std::string> info = Words(root / "proc/meminfo");
  int64_t total = NumberAfter(info, "MemTotal:").value_or(0) * 1024;
  int64_t available = NumberAfter(info, "MemAvailable:").value_or(0) * 1024;
  for (const fs::path& group : ControlGroups(root, "memory")) {
    auto limit = Number(Words(group / "memory.max"));
    if (!limit) limit = Number(Words(group / "memory.limit_in_bytes"));
    if (!limit) continue;
    // The group's total use would count the file cache, which gives way.
    const std::vector<std::string> use = Words(group / "memory.stat");
    const int64_t held =
        NumberAfter(use, "anon").value_or(NumberAfter(use, "total_rss").value_or(0));
    total = std::min(total, *limit);
    available = std::min(available, std::max<int64_t>(0, *limit - held));
  }
  host.memory_bytes = total;
  host.available_memory_bytes = available;
}

}  // namespace

HostLimits ReadHostLimits(const fs::path& root) {
  HostLimits host;
  ReadCpu(root, host);
  ReadMemory(root, host);
  return host;
}

int UsableCpus() {
  static const int count = [] {
    const HostLimits host = ReadHostLimits();
    const int quota = host.cpu_quota > 0 ? static_cast<int>(std::ceil(host.cpu_quota)) : host.cores;
    return std::max(std::min(host.cores, quota), 1);
  }();
  return count;
}

int HelperThreads() { return std::min(UsableCpus(), 8); }

std::string HostName() {
  char name[256] = {};
  ::gethostname(name, sizeof(name) - 1);
  return name;
}

bool IsLoopbackHost(const std::string& host) {
  in_addr v4;
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == 127;
  in6_addr v6;
  return inet_pton(AF_INET6, host.c_str(), &v6) == 1 && IN6_IS_ADDR_LOOPBACK(&v6);
}

std::string EnvironmentVariable(std::initializer_list<const char*> names, std::string fallback) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

}  // namespace cohort
