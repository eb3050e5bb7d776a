#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "cohort/v1/checkpoint.pb.h"
#include "runtime/base/files.h"

namespace cohort {

inline constexpr int kCheckpointFormat = 3;
inline constexpr const char* kAdapterFiles[] = {"adapter_config.json", "adapter_model.safetensors"};

// Whether the folder is meant as one. It may be damaged.
bool IsCheckpoint(const fs::path& folder);

// Checks every file of a checkpoint. Damage is kDataLoss, and a later format an input error.
absl::StatusOr<v1::CheckpointState> ReadCheckpoint(const fs::path& folder);

// A run's checkpoints/ folder. After a crash at any moment, each step-N in it is whole.
class Checkpoints {
 public:
  explicit Checkpoints(fs::path folder) : folder_(std::move(folder)) {}

  // The newest checkpoint that is sound. Damaged ones are set aside, each with a warning.
  absl::StatusOr<std::optional<v1::CheckpointState>> Recover(
      const std::function<void(const std::string&)>& warn);

  // The same without a change to the folder, which a job may be using.
  absl::StatusOr<std::optional<v1::CheckpointState>> Newest(
      const std::function<void(const std::string&)>& warn) const;

  // `write_tensors` fills the folder that it is given. A checkpoint of the same step is replaced.
  absl::Status Save(v1::CheckpointState state,
                    const std::function<absl::Status(const fs::path&)>& write_tensors);

  // Removes the oldest until `limit` are left, but never the newest, the best, or one that holds a
  // file of the user's. 0 keeps all.
  void Prune(int limit, std::optional<int> best) const;

  // Copies a checkpoint's adapter to a PEFT folder.
  absl::Status CopyAdapter(int step, const fs::path& to) const;

  fs::path PathOf(int step) const;
  // The steps of the folders step-N`suffix`.
  std::set<int> Steps(absl::string_view suffix = "") const;

 private:
  fs::path folder_;
};

}  // namespace cohort
