#pragma once

#include <map>
#include <span>
#include <string>

#include "cohort/v1/checkpoint.pb.h"
#include "learner/plan/measures.h"
#include "runtime/base/files.h"

namespace cohort {

// A run's JSON Lines files. A checkpoint records their lengths, and resuming cuts them back to
// those, so that no line is lost or doubled.
class RunLogs {
 public:
  static absl::StatusOr<RunLogs> Open(const fs::path& folder, const v1::CheckpointState& state);

  absl::Status AddStep(int step, const Figures& figures);
  absl::Status AddEvaluation(int step, const Figures& figures);
  absl::Status AddCompletions(int step, const Rollout& rollout, std::span<const double> advantages,
                              bool replaced);

  // Makes all lines durable, and records the lengths in `state`.
  absl::Status Sync(v1::CheckpointState& state);

 private:
  explicit RunLogs(fs::path folder) : folder_(std::move(folder)) {}

  absl::StatusOr<File*> Log(const std::string& name);
  absl::Status Append(const std::string& name, absl::string_view lines);

  fs::path folder_;
  std::map<std::string, File> files_;
};

}  // namespace cohort
