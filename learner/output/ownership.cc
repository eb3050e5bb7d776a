#include "learner/output/ownership.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include "absl/strings/match.h"
#include "data/readers/dataset_files.h"
#include "learner/output/checkpoints.h"
#include "runtime/base/hash.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr const char* kLockFile = ".lock";

std::string Head(const fs::path& path, int bytes) {
  std::string head(bytes, '\0');
  head.resize(std::ifstream(path).read(head.data(), bytes).gcount());
  return head;
}

bool HoldsCheckpoints(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (name == ".incomplete" ||
        (name.starts_with("step-") && IsFile(entry.path() / "checksums.txt")))
      return true;
  }
  return false;
}

// The user may have put another file in a log's place.
bool CouldBeLog(const fs::path& path) {
  return IsFile(path) && std::string_view("{\"step\": ").starts_with(Head(path, 9).c_str());
}

// For a folder without a list: one of checkpoint format 1, or a copy without its hidden files.
bool LooksLikeRunsOwn(const fs::path& folder, const std::string& name) {
  const fs::path path = folder / name;
  if (name == kCheckpointsFolder) return HoldsCheckpoints(path);
  if (name == kAdapterFolder) return HoldsCheckpoints(folder / kCheckpointsFolder);
  if (name == kTrackersFolder) return IsFile(path / kTrackerEvents);
  if (!IsFile(path)) return false;
  if (name == kReportFile) return absl::StrContains(Head(path, 1000), "<title>Cohort</title>");
  if (name != kJobFile) return CouldBeLog(path);
  // A run writes every setting, in this order.
  const std::string yaml = Head(path, 1 << 20);
  return yaml.starts_with("model: ") && absl::StrContains(yaml, "\nadam_epsilon: ") &&
         absl::StrContains(yaml, "\nsapo_temperature_neg: ") && !absl::StrContains(yaml, "\n#");
}

}  // namespace

absl::StatusOr<Ownership> Ownership::Take(const fs::path& folder,
                                          std::span<const std::string> names) {
  Ownership own(folder);
  RETURN_IF_ERROR(own.ReadList());
  for (const std::string& name : names) RETURN_IF_ERROR(own.CheckFree(name));
  RETURN_IF_ERROR(CreateFolders(folder));
  ASSIGN_OR_RETURN(own.lock_, File::Open(folder / kLockFile, O_RDWR | O_CREAT | O_NOFOLLOW));
  // The system frees the lock when its process ends, however that happens.
  if (::flock(own.lock_->fd(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) {
      return InputError("another job is using the output folder ", folder.string(),
                        ". Stop it, or choose another output_dir.");
    }
    // This file system has no locks. With a new file, CheckHeld stops any job that is still here.
    RETURN_IF_ERROR(WriteFileAtomically(folder / kLockFile, ""));
    ASSIGN_OR_RETURN(own.lock_, File::Open(folder / kLockFile, O_RDWR | O_NOFOLLOW));
  }
  RETURN_IF_ERROR(own.ReadList());
  return own;
}

bool IsOutputFolder(const fs::path& folder) {
  return IsFile(folder / kRunFilesList) || HoldsCheckpoints(folder / kCheckpointsFolder);
}

absl::Status Ownership::Clear(const fs::path& folder) {
  if (!IsOutputFolder(folder) && !IsFile(folder / kLockFile)) return absl::OkStatus();
  ASSIGN_OR_RETURN(Ownership own, Take(folder, {}));
  if (!own.job_checksums_.contains(Checksum(ReadFile(folder / kJobFile).value_or(""))))
    own.names_.erase(kJobFile);  // The user has edited it.
  // The list goes last, so that a removal that is cut short can be repeated.
  RETURN_IF_ERROR(own.WriteList());
  std::vector<std::string> names(own.names_.begin(), own.names_.end());
  names.insert(names.end(), {kRunFilesList, kLockFile});
  std::error_code error;
  for (const std::string& name : names) {
    if (fs::path(name).filename() != name || name == "." || name == ".." || name.empty()) continue;
    fs::remove_all(folder / name, error);
    if (error) return FileError("delete", folder / name, error.value());
  }
  fs::remove(folder, error);  // It stays if it holds anything else.
  return absl::OkStatus();
}

absl::Status Ownership::ReadList() {
  if (IsTaken(folder_ / kRunFilesList)) {
    ASSIGN_OR_RETURN(const Json list, ReadJsonFile(folder_ / kRunFilesList));
    try {
      list.at("entries").get_to(names_);
      list.at("job_checksums").get_to(job_checksums_);
      list.at("remedies").get_to(remedies_);
    } catch (const Json::exception&) {
      return InputError((folder_ / kRunFilesList).string(), " is damaged. Delete it.");
    }
    std::erase_if(names_, [&](const std::string& name) {
      return !IsTaken(folder_ / name) || (name.ends_with(".jsonl") && !CouldBeLog(folder_ / name));
    });
    // Checkpoints may be brought in from another run.
    if (HoldsCheckpoints(folder_ / kCheckpointsFolder)) names_.insert(kCheckpointsFolder);
  } else if (IsFile(folder_ / kLockFile) || HoldsCheckpoints(folder_ / kCheckpointsFolder)) {
    for (const char* name :
         {kJobFile, kReportFile, kCheckpointsFolder, kAdapterFolder, kMetricsLog, kEvaluationsLog,
          kCompletionsLog, kHeldOutCompletionsLog, kTrackersFolder}) {
      if (LooksLikeRunsOwn(folder_, name)) names_.insert(name);
    }
    if (Owns(kJobFile)) job_checksums_ = {Checksum(ReadFile(folder_ / kJobFile).value_or(""))};
  }
  return absl::OkStatus();
}

absl::Status Ownership::WriteList() const {
  RETURN_IF_ERROR(CheckHeld());
  const Json list = {
      {"entries", names_}, {"job_checksums", job_checksums_}, {"remedies", remedies_}};
  return WriteFileAtomically(folder_ / kRunFilesList, DumpJson(list) + "\n");
}

absl::Status Ownership::CheckFree(const std::string& name) const {
  const fs::path path = folder_ / name;
  std::error_code ignored;
  const bool is_folder =
      name == kCheckpointsFolder || name == kAdapterFolder || name == kTrackersFolder;
  if (Owns(name) || !IsTaken(path) ||
      (is_folder && IsFolder(path) && fs::is_empty(path, ignored))) {
    return absl::OkStatus();
  }
  return InputError("the job would overwrite ", path.lexically_normal().string(),
                    ", which no run wrote. Choose another output_dir, or move it away.");
}

absl::Status Ownership::CheckHeld() const {
  struct stat held{}, named{};
  if (::fstat(lock_->fd(), &held) == 0 && ::stat(lock_->path().c_str(), &named) == 0 &&
      held.st_dev == named.st_dev && held.st_ino == named.st_ino) {
    return absl::OkStatus();
  }
  return Fault("the output folder ", folder_.string(),
               " was removed or replaced while the job ran");
}

absl::Status Ownership::Claim(const std::string& name) {
  if (Owns(name)) return CheckHeld();
  RETURN_IF_ERROR(CheckHeld());
  RETURN_IF_ERROR(CheckFree(name));
  names_.insert(name);
  return WriteList();
}

absl::StatusOr<bool> Ownership::WriteJob(const std::string& yaml) {
  RETURN_IF_ERROR(Claim(kJobFile));
  const fs::path path = folder_ / kJobFile;
  std::set<uint64_t> checksums = {Checksum(yaml)};
  if (IsTaken(path)) {
    ASSIGN_OR_RETURN(const std::string present, ReadFile(path));
    if (!job_checksums_.contains(Checksum(present))) return present == yaml;
    checksums.insert(Checksum(present));  // It stays, should the process end between the writes.
  }
  job_checksums_ = std::move(checksums);
  RETURN_IF_ERROR(WriteList());
  RETURN_IF_ERROR(WriteFileAtomically(path, yaml));
  return true;
}

absl::Status Ownership::SetRemedies(std::set<std::string> settings) {
  if (settings == remedies_) return absl::OkStatus();
  remedies_ = std::move(settings);
  return WriteList();
}

}  // namespace cohort
