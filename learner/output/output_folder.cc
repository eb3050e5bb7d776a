#include "learner/output/output_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<OutputFolder> OutputFolder::Open(const fs::path& path, const Warn& warn) {
  RETURN_IF_ERROR(CreateFolders(path));
  ASSIGN_OR_RETURN(File lock, File::Open(path / ".lock", O_RDWR | O_CREAT | O_NOFOLLOW));
  // The system frees the lock when its process ends, however that happens.
  if (::flock(lock.fd(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) {
      return InputError("another job is using the output folder ", path.string(),
                        ". Stop it, or choose another output_dir.");
    }
    warn(absl::StrCat(path.string(), " cannot be locked. Make sure that no other job uses it."));
  }
  OutputFolder folder(path, std::move(lock));
  ASSIGN_OR_RETURN(folder.resumed_, folder.checkpoints_.Recover(warn));
  if (!folder.resumed_ && IsFile(path / "adapter" / "adapter_model.safetensors")) {
    return InputError(path.string(),
                      " holds a trained adapter, but no sound checkpoint to go on "
                      "from. Choose another output_dir, or move the adapter away.");
  }
  return folder;
}

fs::path OutputFolder::resumed_path() const {
  return resumed_ ? checkpoints_.PathOf(resumed_->step()) : fs::path();
}

absl::Status OutputFolder::Begin(const std::string& job_yaml) {
  RETURN_IF_ERROR(WriteFileAtomically(path_ / "job.yaml", job_yaml));
  ASSIGN_OR_RETURN(logs_, RunLogs::Open(path_, resumed_.value_or(v1::CheckpointState())));
  return absl::OkStatus();
}

absl::Status OutputFolder::Save(v1::CheckpointState& state,
                                const std::function<absl::Status(const fs::path&)>& write_tensors) {
  RETURN_IF_ERROR(logs_->Sync(state));
  return checkpoints_.Save(state, write_tensors);
}

void OutputFolder::Prune(const v1::CheckpointState& state) const {
  checkpoints_.Prune(state.job().save_total_limit(),
                     state.has_best_step() ? std::optional(state.best_step()) : std::nullopt);
}

}  // namespace cohort
