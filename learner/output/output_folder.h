#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "learner/output/checkpoints.h"
#include "learner/output/ownership.h"
#include "learner/output/run_logs.h"

namespace cohort {

// A job's output folder. Every write to it goes through here.
class OutputFolder {
 public:
  using Warn = std::function<void(const std::string&)>;

  // Finds the checkpoint to resume from. Changes no log yet, since the job may still be refused.
  static absl::StatusOr<std::unique_ptr<OutputFolder>> Open(const v1::JobSpec& job, Warn warn);

  const std::optional<v1::CheckpointState>& resumed() const { return resumed_; }
  // Empty for a new run.
  fs::path resumed_path() const;

  // Writes job.yaml, and cuts the logs back to the checkpoint.
  absl::Status Begin(const std::string& job_yaml);
  RunLogs& logs() { return *logs_; }

  // Saves a checkpoint, with the logs as they are.
  absl::Status Save(v1::CheckpointState& state,
                    const std::function<absl::Status(const fs::path&)>& write_tensors);
  // Applies save_total_limit.
  void Prune(const v1::CheckpointState& state) const;
  // Prunes before any new save if the limit is below the resumed run's, to cure a full disk or
  // quota.
  void ApplyLowerLimit(int limit) const;
  // Writes adapter/ from the checkpoint of the record's step.
  absl::Status Publish(const v1::AdapterRecord& record);
  // Makes the folder for the trackers, which write in it themselves.
  absl::StatusOr<fs::path> ClaimTrackersFolder();
  // Does nothing before Begin.
  absl::Status WriteReport(const std::string& html);

  // A setting that the error speaks of may differ when the run is resumed, until its next
  // checkpoint.
  void NoteFailure(const absl::Status& error);
  const std::set<std::string>& remedies() const { return ownership_.remedies(); }

 private:
  OutputFolder(const fs::path& path, Ownership ownership, Warn warn)
      : path_(path),
        ownership_(std::move(ownership)),
        warn_(std::move(warn)),
        checkpoints_(path / kCheckpointsFolder) {}

  const fs::path path_;
  Ownership ownership_;
  const Warn warn_;
  Checkpoints checkpoints_;
  std::optional<v1::CheckpointState> resumed_;
  std::optional<RunLogs> logs_;
};

}  // namespace cohort
