#include "services/jobs/job_api.h"

#include <fcntl.h>

#include <algorithm>
#include <map>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/synchronization/mutex.h"
#include "cohort/v1/job_service.grpc.pb.h"
#include "job/file/job_file.h"
#include "learner/output/adapter_record.h"
#include "learner/output/ownership.h"
#include "runtime/base/files.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/rpc/server.h"
#include "runtime/rpc/transport.h"
#include "services/jobs/admission.h"
#include "services/jobs/download.h"
#include "services/jobs/job_queue.h"
#include "services/jobs/job_state.h"
#include "services/jobs/rate_limiter.h"

namespace cohort {
namespace {

using grpc::ServerContext;

constexpr size_t kMaxNameBytes = 128;
constexpr int kDefaultPageSize = 50;
constexpr int kMaxPageSize = 200;
// With these two, no message reaches the 4 MiB that clients accept by default.
constexpr int64_t kMaxPageBytes = 2 << 20;
// How soon a watch notices that its client has gone.
constexpr auto kWatchPoll = absl::Milliseconds(500);

template <typename Message>
absl::Status Reply(absl::StatusOr<Message> result, Message* reply) {
  ASSIGN_OR_RETURN(*reply, std::move(result));
  return absl::OkStatus();
}

template <typename Message>
absl::Status Send(grpc::ServerWriter<Message>& stream, const Message& message) {
  return stream.Write(message) ? absl::OkStatus() : absl::CancelledError("the client has gone");
}

absl::Status CheckRequest(const User& user, const v1::SubmitJobRequest& request) {
  if (request.request_id().size() > kMaxNameBytes)
    return InputError("request_id is over ", kMaxNameBytes, " bytes");
  if (request.sweep().size() > kMaxNameBytes)
    return InputError("sweep is over ", kMaxNameBytes, " bytes");
  if (request.weight() != 0 && !(request.weight() >= 0.001 && request.weight() <= 1000))
    return InputError("weight must be from 0.001 to 1000");
  if (user.is_admin() || request.priority() <= user.max_priority) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat(user.name, " may give a priority of at most ", user.max_priority));
}

absl::StatusOr<v1::ListJobsResponse> ListPage(JobQueue& queue, const User& user,
                                              const v1::ListJobsRequest& request) {
  if (request.page_size() < 0) return InputError("page_size is negative");
  JobStore::Filter filter = {.max_jobs = request.page_size() == 0
                                             ? kDefaultPageSize  //
                                             : std::min(request.page_size(), kMaxPageSize),
                             .max_bytes = kMaxPageBytes,
                             .user = user.is_admin() ? request.user() : user.name,
                             .sweep = request.sweep()};
  if (!request.user().empty() && !user.MaySee(request.user()))
    return absl::PermissionDeniedError("only an admin may list another user's jobs");
  if (!request.page_token().empty() &&
      !absl::SimpleAtoi(request.page_token(), &filter.before_number)) {
    return InputError("page_token is not one that this service gave out");
  }
  for (const int number : request.states()) {
    if (number == 0 || !v1::Job::State_IsValid(number)) return InputError(number, " is no state");
    const auto state = static_cast<v1::Job::State>(number);
    if (std::ranges::count(filter.states, state) == 0) filter.states.push_back(state);
  }
  ASSIGN_OR_RETURN(std::vector<StoredJob> jobs, queue.List(filter));
  v1::ListJobsResponse page;
  if (jobs.empty()) return page;
  for (StoredJob& stored : jobs) *page.add_jobs() = std::move(stored.job);
  filter.before_number = jobs.back().number;
  filter.max_jobs = 1;
  ASSIGN_OR_RETURN(const std::vector<StoredJob> later, queue.List(filter));
  if (!later.empty()) page.set_next_page_token(absl::StrCat(filter.before_number));
  return page;
}

absl::Status Watch(JobQueue& queue, const v1::WatchJobRequest& request, ServerContext& context,
                   grpc::ServerWriter<v1::WatchJobResponse>& stream,
                   const std::function<absl::Status()>& still_allowed) {
  int64_t sequence = request.after_sequence();
  v1::Job::State told = v1::Job::STATE_UNSPECIFIED;
  while (!context.IsCancelled()) {
    ASSIGN_OR_RETURN(JobQueue::News news, queue.Await(request.id(), sequence, told, kWatchPoll));
    RETURN_IF_ERROR(still_allowed());
    const v1::Job::State state = news.job.state();
    // At the start the job goes first. Later, and at its end, the events that led there do.
    const bool starting = told == v1::Job::STATE_UNSPECIFIED;
    const bool began = state == v1::Job::RUNNING && told == v1::Job::QUEUED;
    if (state != told && (news.events.empty() || began || (starting && !IsFinished(state)))) {
      v1::WatchJobResponse update;
      update.set_sequence(sequence);
      *update.mutable_job() = std::move(news.job);
      RETURN_IF_ERROR(Send(stream, update));
      if (IsFinished(state)) return absl::OkStatus();
      told = state;
    }
    for (const v1::WatchJobResponse& event : news.events) {
      RETURN_IF_ERROR(Send(stream, event));
      sequence = event.sequence();
    }
  }
  return absl::CancelledError("the client has gone");
}

class JobApi final : public v1::JobService::Service {
 public:
  JobApi(JobQueue& queue, const Admission& admission, const JobServerOptions& options)
      : queue_(queue),
        admission_(admission),
        options_(options),
        rate_(options.limits.requests_per_second) {}

  grpc::Status SubmitJob(ServerContext* context, const v1::SubmitJobRequest* request,
                         v1::Job* job) override {
    return Call(*context, [&](const User& user) {
      RETURN_IF_ERROR(CheckRequest(user, *request));
      v1::SubmitJobRequest known = *request;
      known.GetReflection()->MutableUnknownFields(&known)->Clear();
      return Reply(queue_.Submit(user, known, Admitting(user, known.spec())), job);
    });
  }

  grpc::Status ValidateJob(ServerContext* context, const v1::ValidateJobRequest* request,
                           v1::JobSpec* spec) override {
    return Call(*context, [&](const User& user) {
      return Reply(queue_.Validate(user, Admitting(user, request->spec())), spec);
    });
  }

  grpc::Status ParseJob(ServerContext* context, const v1::ParseJobRequest* request,
                        v1::JobSpec* spec) override {
    return Call(*context, [&](const User&) {
      return Reply(ParseSettings(request->content(), request->name()), spec);
    });
  }

  grpc::Status GetJob(ServerContext* context, const v1::GetJobRequest* request,
                      v1::Job* job) override {
    return Call(*context, [&](const User& user) { return Reply(Find(user, request->id()), job); });
  }

  grpc::Status ListJobs(ServerContext* context, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* page) override {
    return Call(*context,
                [&](const User& user) { return Reply(ListPage(queue_, user, *request), page); });
  }

  grpc::Status CancelJob(ServerContext* context, const v1::CancelJobRequest* request,
                         v1::Job* job) override {
    return Change(*context, request->id(), &JobQueue::Cancel, job);
  }

  grpc::Status PauseJob(ServerContext* context, const v1::PauseJobRequest* request,
                        v1::Job* job) override {
    return Change(*context, request->id(), &JobQueue::Pause, job);
  }

  grpc::Status ResumeJob(ServerContext* context, const v1::ResumeJobRequest* request,
                         v1::Job* job) override {
    return Change(*context, request->id(), &JobQueue::Resume, job);
  }

  grpc::Status DeleteJob(ServerContext* context, const v1::DeleteJobRequest* request,
                         v1::Job* job) override {
    return Call(*context, [&](const User& user) {
      ASSIGN_OR_RETURN(const v1::Job found, Find(user, request->id()));
      const std::function clear = [&](const std::string& folder) {
        RETURN_IF_ERROR(admission_.For(user).writable().Check(folder));
        if (const int step = LastStepIn(folder); step > found.step()) {
          return absl::FailedPreconditionError(absl::StrCat(
              "the output folder holds a run of ", step, " steps, but this job reached step ",
              found.step(), ". That is another run's work, so delete the job without its output."));
        }
        return Ownership::Clear(folder);
      };
      return Reply(queue_.Delete(request->id(), request->output() ? clear : nullptr), job);
    });
  }

  grpc::Status GetUsage(ServerContext* context, const v1::GetUsageRequest*,
                        v1::GetUsageResponse* reply) override {
    return Call(*context, [&](const User& user) -> absl::Status {
      ASSIGN_OR_RETURN(const v1::GetUsageResponse all, queue_.Usage());
      for (const auto& [name, usage] : all.users()) {
        if (user.MaySee(name)) (*reply->mutable_users())[name] = usage;
      }
      return absl::OkStatus();
    });
  }

  grpc::Status WatchJob(ServerContext* context, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::WatchJobResponse>* stream) override {
    return Stream(*context, [&](const User& user) -> absl::Status {
      ASSIGN_OR_RETURN(const v1::Job job, Find(user, request->id()));
      return Watch(queue_, *request, *context, *stream, [&]() -> absl::Status {
        ASSIGN_OR_RETURN(const User now, Caller(*context));
        return now.MaySee(job.user()) ? absl::OkStatus() : NoSuchJob(job.id());
      });
    });
  }

  grpc::Status DownloadAdapter(ServerContext* context, const v1::DownloadAdapterRequest* request,
                               grpc::ServerWriter<v1::FileChunk>* stream) override {
    return Stream(*context, [&](const User& user) -> absl::Status {
      RETURN_IF_ERROR(Find(user, request->id()).status());
      ASSIGN_OR_RETURN(const v1::Job job, queue_.ForDownload(request->id()));
      return SendAdapter(job, admission_.For(user).writable(),
                         [&](const v1::FileChunk& chunk) { return Send(*stream, chunk); });
    });
  }

  grpc::Status BackUpStore(ServerContext* context, const v1::BackUpStoreRequest*,
                           grpc::ServerWriter<v1::FileChunk>* stream) override {
    return Stream(*context, [&](const User& user) -> absl::Status {
      if (!user.is_admin()) return absl::PermissionDeniedError("only an admin may make a backup");
      const fs::path path = options_.state_dir / ("jobs.sqlite.copy-" + RandomHex(8));
      RETURN_IF_ERROR(File::Open(path, O_WRONLY | O_CREAT | O_EXCL, 0600).status());
      const absl::Status copied = queue_.BackUp(path);
      const absl::StatusOr<File> file = File::Open(path, O_RDONLY);
      std::error_code ignored;
      fs::remove(path, ignored);
      RETURN_IF_ERROR(copied);
      RETURN_IF_ERROR(file.status());
      return SendFile(*file, "jobs.sqlite",
                      [&](const v1::FileChunk& chunk) { return Send(*stream, chunk); });
    });
  }

 private:
  using Body = std::function<absl::Status(const User&)>;

  absl::StatusOr<User> Caller(const ServerContext& context) const {
    return CallerOf(context, options_.access, v1::JobService::service_full_name());
  }

  absl::StatusOr<v1::Job> Find(const User& user, const std::string& id) const {
    ASSIGN_OR_RETURN(v1::Job job, queue_.Get(id));
    if (!user.MaySee(job.user())) return NoSuchJob(id);
    return job;
  }

  JobQueue::Admit Admitting(const User& user, const v1::JobSpec& spec) const {
    return [&](const std::string& id) { return admission_.For(user).Admit(spec, id); };
  }

  grpc::Status Call(ServerContext& context, const Body& body) {
    const std::string peer = context.peer();
    const auto now = absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
    if (!rate_.Allows(peer.substr(0, peer.rfind(':')), now)) {
      context.AddTrailingMetadata(kRetryAfterKey,
                                  absl::StrCat(1000 / options_.limits.requests_per_second + 1));
      return {grpc::RESOURCE_EXHAUSTED, absl::StrCat("over ", options_.limits.requests_per_second,
                                                     " requests a second from this address")};
    }
    const absl::StatusOr<User> user = Caller(context);
    return ToGrpc(user.ok() ? Catching([&] { return body(*user); }) : user.status());
  }

  grpc::Status Change(ServerContext& context, const std::string& id,
                      absl::StatusOr<v1::Job> (JobQueue::*change)(const std::string&),
                      v1::Job* job) {
    return Call(context, [&](const User& user) {
      RETURN_IF_ERROR(Find(user, id).status());
      return Reply((queue_.*change)(id), job);
    });
  }

  int AddStreams(const User& user, int count) {
    absl::MutexLock lock(&streams_mutex_);
    return streams_[user.name] += count;
  }

  // A stream holds a thread for as long as it lasts. The limit is each user's own, so that none
  // can shut the others out.
  grpc::Status Stream(ServerContext& context, const Body& body) {
    return Call(context, [&](const User& user) {
      const absl::Cleanup leave = [&] { AddStreams(user, -1); };
      if (AddStreams(user, 1) <= options_.limits.streams) return body(user);
      return absl::ResourceExhaustedError(absl::StrCat(
          user.name, " has over ", options_.limits.streams, " watches and downloads at once"));
    });
  }

  JobQueue& queue_;
  const Admission& admission_;
  const JobServerOptions options_;
  RateLimiter rate_;
  absl::Mutex streams_mutex_;
  std::map<std::string, int> streams_ ABSL_GUARDED_BY(streams_mutex_);
};

}  // namespace

std::shared_ptr<grpc::Service> MakeJobApi(JobQueue& queue, const Admission& admission,
                                          const JobServerOptions& options) {
  return std::make_shared<JobApi>(queue, admission, options);
}

}  // namespace cohort
