#pragma once

#include <functional>
#include <optional>
#include <string>

#include "learner/output/checkpoints.h"
#include "learner/output/run_logs.h"

namespace cohort {

// A job's output folder, which no other job can open while this lives.
class OutputFolder {
 public:
  using Warn = std::function<void(const std::string&)>;

  // Finds the checkpoint to resume from. Changes no log yet, since the job may still be refused.
  static absl::StatusOr<OutputFolder> Open(const fs::path& path, const Warn& warn);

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
  // Writes adapter/ from the checkpoint of this step.
  absl::Status Publish(int step) const { return checkpoints_.CopyAdapter(step, path_ / "adapter"); }

 private:
  OutputFolder(const fs::path& path, File lock)
      : path_(path), lock_(std::move(lock)), checkpoints_(path / "checkpoints") {}

  fs::path path_;
  File lock_;
  Checkpoints checkpoints_;
  std::optional<v1::CheckpointState> resumed_;
  std::optional<RunLogs> logs_;
};

}  // namespace cohort
