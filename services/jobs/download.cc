#include "services/jobs/download.h"

#include <fcntl.h>

#include <algorithm>

#include "learner/output/adapter_record.h"
#include "learner/output/checkpoints.h"
#include "learner/output/ownership.h"
#include "runtime/base/proto_json.h"
#include "runtime/base/status.h"
#include "services/jobs/job_state.h"

namespace cohort {
namespace {

constexpr int64_t kChunkBytes = 1 << 20;

// Opens them all at once, so that they belong together even if the folder is then replaced.
absl::StatusOr<std::vector<File>> OpenFilesIn(const fs::path& folder, const PathPolicy& policy) {
  RETURN_IF_ERROR(policy.Check(folder));
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::end(entry);
       entry.increment(error)) {
    RETURN_IF_ERROR(policy.Check(entry->path()));
    if (IsFile(entry->path())) paths.push_back(entry->path());
  }
  if (paths.empty()) return absl::NotFoundError(folder.string() + " no longer holds the adapter");
  if (error) return FileError("list", folder, error.value());
  std::ranges::sort(paths);
  std::vector<File> files;
  for (const fs::path& path : paths) {
    ASSIGN_OR_RETURN(File file, File::Open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK));
    files.push_back(std::move(file));
  }
  return files;
}

// The queue may no longer have the job that trained the folder further.
absl::Status CheckOwn(const v1::Job& job, int last_step) {
  if (!IsFinished(job.state()) || last_step <= job.step()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "another run has since replaced the adapter in that output folder: it is at step ", last_step,
      ", and ", job.id(), " reached step ", job.step()));
}

absl::Status SendCheckpoint(const v1::Job& job, const PathPolicy& policy, const SendChunk& send) {
  const fs::path folder = fs::path(job.spec().output_dir()) / kCheckpointsFolder;
  RETURN_IF_ERROR(policy.Check(folder));
  const Checkpoints checkpoints(folder);
  ASSIGN_OR_RETURN(const auto state, checkpoints.Newest([](const std::string&) {}));
  if (!state)
    return absl::FailedPreconditionError(
        absl::StrCat(job.id(), " has no adapter, since its state is ", StateName(job.state()),
                     " and it has saved no checkpoint"));
  RETURN_IF_ERROR(CheckOwn(job, state->step()));
  ASSIGN_OR_RETURN(const std::vector<File> files,
                   OpenFilesIn(checkpoints.PathOf(state->step()), policy));
  for (const File& file : files) {
    if (std::ranges::count(kAdapterFiles, file.path().filename().string()) > 0)
      RETURN_IF_ERROR(SendFile(file, file.path().filename(), send));
  }
  v1::FileChunk record;
  record.set_name(kAdapterRecordFile);
  record.set_data(ToJsonFile(RecordOf(*state, state->step())));
  record.set_size(std::ssize(record.data()));
  return send(record);
}

}  // namespace

absl::Status SendFile(const File& file, const std::string& name, const SendChunk& send) {
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  v1::FileChunk chunk;
  chunk.set_name(name);
  chunk.set_size(size);
  for (int64_t offset = 0; offset == 0 || offset < size; offset += kChunkBytes) {
    chunk.mutable_data()->resize(std::min(kChunkBytes, size - offset));
    RETURN_IF_ERROR(file.ReadAt(offset, *chunk.mutable_data()));
    RETURN_IF_ERROR(send(chunk));
  }
  return absl::OkStatus();
}

absl::Status SendAdapter(const v1::Job& job, const PathPolicy& policy, const SendChunk& send) {
  if (job.state() != v1::Job::SUCCEEDED) return SendCheckpoint(job, policy, send);
  const fs::path folder = fs::path(job.spec().output_dir()) / kAdapterFolder;
  ASSIGN_OR_RETURN(const std::vector<File> files, OpenFilesIn(folder, policy));
  ASSIGN_OR_RETURN(const auto record, ReadAdapterRecord(folder));
  if (record) RETURN_IF_ERROR(CheckOwn(job, record->last_step()));
  for (const File& file : files) RETURN_IF_ERROR(SendFile(file, file.path().filename(), send));
  return absl::OkStatus();
}

}  // namespace cohort
