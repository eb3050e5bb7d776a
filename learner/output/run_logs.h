#pragma once

#include <map>
#include <span>
#include <string>

#include "cohort/v1/checkpoint.pb.h"
#include "learner/batch/metrics.h"
#include "learner/output/ownership.h"
#include "runtime/base/files.h"

namespace cohort {

// A run's JSON Lines files. A checkpoint records their lengths, and resuming cuts them back to
// those, so that no line is lost or doubled.
class RunLogs {
 public:
  // `ownership` must outlive the logs.
  static absl::StatusOr<RunLogs> Open(const fs::path& folder, Ownership& ownership,
                                      const v1::CheckpointState& state);

  absl::Status AddStep(int step, const Metrics& metrics);
  absl::Status AddEvaluation(int step, const Metrics& metrics);
  absl::Status AddCompletions(const v1::JobSpec& spec, int step, const Rollout& rollout,
                              std::span<const double> advantages, bool replaced);
  absl::Status AddHeldOutCompletions(absl::string_view lines);

  // Makes all lines durable, and records the lengths in `state`.
  absl::Status Sync(v1::CheckpointState& state);

 private:
  RunLogs(fs::path folder, Ownership& ownership)
      : folder_(std::move(folder)), ownership_(&ownership) {}

  absl::StatusOr<File*> Log(const std::string& name);
  absl::Status Append(const std::string& name, absl::string_view lines);

  fs::path folder_;
  Ownership* ownership_;
  std::map<std::string, File> files_;
};

// A JSON line for each completion of a held-out row, which `cohort score --eval` can read.
std::string HeldOutLines(const v1::JobSpec& spec, int step, const v1::Prompt& prompt,
                         const v1::Group& group);

}  // namespace cohort
