#include "cli/job_client.h"

#include <fcntl.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <optional>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "runtime/base/files.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/rpc/channel.h"
#include "runtime/rpc/transport.h"
#include "services/jobs/job_state.h"

namespace cohort {
namespace {

constexpr absl::Duration kRetryPause = absl::Milliseconds(200);

// A server that shuts down cancels its calls.
bool IsOutOfReach(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status) ||
         absl::IsDeadlineExceeded(status);
}

bool SameBytes(const fs::path& a, const fs::path& b) {
  using Bytes = std::istreambuf_iterator<char>;
  std::ifstream first(a, std::ios::binary);
  std::ifstream second(b, std::ios::binary);
  return IsFile(a) && IsFile(b) && std::equal(Bytes(first), Bytes(), Bytes(second), Bytes());
}

// Writes a stream's files into `folder`, and returns their names.
absl::StatusOr<std::vector<std::string>> ReceiveFiles(grpc::ClientReader<v1::FileChunk>& stream,
                                                      const fs::path& folder, int mode) {
  std::vector<std::string> names;
  std::optional<File> file;
  int64_t missing = 0;
  for (v1::FileChunk chunk; stream.Read(&chunk);) {
    const std::string& name = chunk.name();
    if (names.empty() || name != names.back()) {
      if (missing != 0) break;
      if (absl::StrContains(name, '/') || absl::StrContains(name, '\0')) {
        return absl::DataLossError("the service sent a file name with a folder in it");
      }
      ASSIGN_OR_RETURN(file, File::Open(folder / name, O_WRONLY | O_CREAT | O_EXCL, mode));
      names.push_back(name);
      missing = chunk.size();
    }
    RETURN_IF_ERROR(file->Write(chunk.data()));
    missing -= chunk.data().size();
    if (missing == 0) RETURN_IF_ERROR(file->Sync());
  }
  if (missing != 0) return Fault(names.back(), " did not arrive whole");
  return names;
}

absl::StatusOr<std::vector<fs::path>> SaveFiles(
    const std::function<std::unique_ptr<grpc::ClientReader<v1::FileChunk>>(grpc::ClientContext&)>&
        open,
    const fs::path& folder, bool replace, int mode) {
  RETURN_IF_ERROR(CreateFolders(folder));
  ASSIGN_OR_RETURN(const TemporaryFolder staging, TemporaryFolder::Create(folder));
  grpc::ClientContext context;
  const auto stream = open(context);
  const absl::StatusOr<std::vector<std::string>> names =
      ReceiveFiles(*stream, staging.path(), mode);
  if (!names.ok()) context.TryCancel();
  const absl::Status ending = FromGrpc(stream->Finish());
  RETURN_IF_ERROR(names.status());
  RETURN_IF_ERROR(ending);

  std::vector<fs::path> paths;
  for (const std::string& name : *names) {
    const fs::path& path = paths.emplace_back(folder / name);
    if (replace || !IsTaken(path) || SameBytes(path, staging.path() / name)) continue;
    return InputError(path.string(), " exists. Choose another folder, or pass --force.");
  }
  for (const std::string& name : *names) {
    RETURN_IF_ERROR(RenameDurably(staging.path() / name, folder / name));
  }
  return paths;
}

}  // namespace

absl::StatusOr<JobClient> JobClient::Create(const std::string& address, const ClientAccess& access,
                                            absl::Duration patience) {
  ASSIGN_OR_RETURN(const auto channel, MakeChannel(address, access));
  return JobClient(address, channel, patience);
}

absl::Status JobClient::Retry(const absl::Time& deadline,
                              const std::function<absl::Status()>& attempt) const {
  while (true) {
    absl::Status status = attempt();
    if (!IsOutOfReach(status)) return status;
    if (absl::Now() + 3 * kRetryPause > deadline) {
      return Fault("the learner at ", address_, " is not available. Check that it runs, and that ",
                   "--server and the TLS flags match it. The last error: ", status.message());
    }
    absl::SleepFor(kRetryPause);
    HelpReconnect(*channel_);
  }
}

absl::Status JobClient::CallUnary(
    const std::function<grpc::Status(grpc::ClientContext&)>& call) const {
  const absl::Time deadline = absl::Now() + patience_;
  return Retry(deadline, [&] {
    while (true) {
      grpc::ClientContext context;
      context.set_deadline(absl::ToChronoTime(deadline));
      const grpc::Status status = call(context);
      if (!context.GetServerTrailingMetadata().contains(kRetryAfterKey) ||
          absl::Now() + 3 * kRetryPause > deadline) {
        return FromGrpc(status);
      }
      absl::SleepFor(kRetryPause);
    }
  });
}

absl::StatusOr<v1::Job> JobClient::Get(const std::string& id) const {
  v1::GetJobRequest request;
  request.set_id(id);
  return Call(&Stub::GetJob, request);
}

absl::StatusOr<v1::Job> JobClient::Watch(
    const std::string& id, absl::Duration outage,
    const std::function<void(const v1::WatchJobResponse&)>& show) const {
  // A stream has no deadline, so a plain call is what finds a service that does not answer.
  RETURN_IF_ERROR(Get(id).status());
  v1::WatchJobRequest request;
  request.set_id(id);
  v1::Job job;
  absl::Time deadline = absl::Now() + outage;
  RETURN_IF_ERROR(Retry(deadline, [&] {
    grpc::ClientContext context;
    const auto stream = stub_->WatchJob(&context, request);
    bool heard = false;
    for (v1::WatchJobResponse update; stream->Read(&update); heard = true) {
      request.set_after_sequence(update.sequence());
      if (update.has_event() || update.job().state() != job.state()) show(update);
      if (update.has_job()) job = update.job();
    }
    absl::Status status = FromGrpc(stream->Finish());
    if (IsFinished(job.state())) return absl::OkStatus();
    if (heard) {
      LogWarning("lost the learner at ", address_, "; waiting for it to come back");
      deadline = absl::Now() + outage;
    }
    return status.ok() ? Fault("the stream ended before the job") : status;
  }));
  return job;
}

absl::StatusOr<std::vector<fs::path>> JobClient::Download(const std::string& id,
                                                          const fs::path& folder,
                                                          bool replace) const {
  ASSIGN_OR_RETURN(const v1::Job job, Get(id));
  if (job.state() != v1::Job::SUCCEEDED) {
    if (job.step() == 0)
      return InputError(id, " has no adapter, since its state is ", StateName(job.state()));
    LogInfo(id, " has not succeeded, so this is the adapter of its newest checkpoint");
  }
  v1::DownloadAdapterRequest request;
  request.set_id(id);
  return SaveFiles([&](auto& context) { return stub_->DownloadAdapter(&context, request); }, folder,
                   replace, 0666);
}

absl::StatusOr<std::vector<fs::path>> JobClient::BackUp(const fs::path& folder,
                                                        bool replace) const {
  RETURN_IF_ERROR(Call(&Stub::GetUsage, v1::GetUsageRequest()).status());  // As in Watch.
  return SaveFiles([&](auto& context) { return stub_->BackUpStore(&context, {}); }, folder, replace,
                   0600);
}

}  // namespace cohort
