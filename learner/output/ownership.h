#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/files.h"

namespace cohort {

// What a run writes in its output folder.
inline constexpr const char* kJobFile = "job.yaml";
inline constexpr const char* kReportFile = "report.html";
inline constexpr const char* kCheckpointsFolder = "checkpoints";
inline constexpr const char* kAdapterFolder = "adapter";
inline constexpr const char* kTrackersFolder = "trackers";
inline constexpr const char* kMetricsLog = "metrics.jsonl";
inline constexpr const char* kEvaluationsLog = "eval.jsonl";
inline constexpr const char* kCompletionsLog = "completions.jsonl";
inline constexpr const char* kHeldOutCompletionsLog = "eval_completions.jsonl";
inline constexpr const char* kTrackerEvents = "events.jsonl";  // In kTrackersFolder.

// Whether a run has written in this folder.
bool IsOutputFolder(const fs::path& folder);

// A hold on an output folder, which no other job can get while this lives, and the list of the
// entries in it that runs have written. Nothing else in it is ever changed.
class Ownership {
 public:
  // Fails, before it writes anything, if one of `names` is someone else's.
  static absl::StatusOr<Ownership> Take(const fs::path& folder, std::span<const std::string> names);

  // Removes what runs have written, and the folder if that was all.
  static absl::Status Clear(const fs::path& folder);

  bool Owns(const std::string& name) const { return names_.contains(name); }

  // Fails if the folder has been removed or replaced since Take.
  absl::Status CheckHeld() const;
  // Call it before each write to an entry.
  absl::Status Claim(const std::string& name);
  // Writes job.yaml. Returns false, and leaves it, if the user has edited it.
  absl::StatusOr<bool> WriteJob(const std::string& yaml);

  // The settings that errors have spoken of since the last checkpoint.
  const std::set<std::string>& remedies() const { return remedies_; }
  absl::Status SetRemedies(std::set<std::string> settings);

 private:
  explicit Ownership(fs::path folder) : folder_(std::move(folder)) {}

  absl::Status ReadList();
  absl::Status WriteList() const;
  absl::Status CheckFree(const std::string& name) const;

  fs::path folder_;
  std::optional<File> lock_;
  std::set<std::string> names_;
  std::set<uint64_t> job_checksums_;
  std::set<std::string> remedies_;
};

}  // namespace cohort
