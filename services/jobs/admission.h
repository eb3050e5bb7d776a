#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"
#include "runtime/base/path_policy.h"
#include "services/jobs/options.h"

namespace cohort {

// Holds a submitted job to what the operator allows. Thread-safe.
class Admission {
 public:
  // Jobs may not write into `state_dir`.
  static absl::StatusOr<Admission> Create(AdmissionOptions options,
                                          const std::filesystem::path& state_dir);

  // The rules for one user's jobs. Those of any but an admin write only in users/NAME, and read
  // nothing that another's wrote.
  Admission For(const User& user) const;

  // Completes a spec as it was sent, and checks it. The output folder defaults to runs/ID.
  absl::StatusOr<v1::JobSpec> Admit(v1::JobSpec spec, const std::string& id) const;

  // For a completed spec. Links and the operator's flags may change while a job waits, so this is
  // repeated when it starts.
  absl::Status Check(const v1::JobSpec& spec) const;
  // Asks the hub whether the job's models and datasets there are public, so only a job's start can
  // wait for it.
  absl::Status CheckHub(const v1::JobSpec& spec, const std::function<bool()>& cancelled) const;

  // The data root and the model folders.
  const PathPolicy& readable() const { return readable_; }
  // The data root, or the user's folder in it.
  const PathPolicy& writable() const { return writable_; }

 private:
  Admission(AdmissionOptions options, std::filesystem::path state_dir);

  absl::Status CheckModel(const std::string& model) const;
  absl::Status CheckInputFolder(const std::filesystem::path& folder) const;
  absl::Status CheckRows(const std::string& path) const;
  absl::Status CheckOutput(const std::filesystem::path& folder) const;
  absl::Status CheckReward(const v1::RewardSpec& reward) const;

  AdmissionOptions options_;  // With the links in its folders followed.
  std::filesystem::path state_dir_;
  std::filesystem::path home_;  // Where output_dir starts.
  bool may_run_python_ = true;
  PathPolicy readable_;
  PathPolicy writable_;
};

}  // namespace cohort
