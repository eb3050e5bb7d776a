#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

// Where a step's time goes, from what StartProfiling wrote.
namespace cohort {

struct ProfileEntry {
  std::string name;
  int64_t calls = 0;
  double seconds = 0;
};

// An op or a kernel at work.
struct Activity {
  int entry = 0;
  int64_t begin = 0, end = 0;  // In nanoseconds.
};

// Adds each activity's call and time to its entry. Those that run at once, on other threads,
// streams or devices, share that time equally, so the seconds never add up to more than the
// clock's.
void ShareTime(std::span<const Activity> activities, std::span<ProfileEntry> entries);

// A kernel's symbol, as C++ without its namespaces and parameters. Other names stay as they are.
std::string PlainKernelName(const std::string& symbol);

// Of all the processes that write into the folder, which must be alive and idle. Largest first.
absl::StatusOr<std::vector<ProfileEntry>> ReadProfile(const std::filesystem::path& folder,
                                                      absl::Time begin, absl::Time end);

std::string ProfileTable(std::span<const ProfileEntry> entries, double step_seconds);

}  // namespace cohort
