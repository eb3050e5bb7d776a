#include "cli/job_commands.h"

#include <limits>

#include "cli/access_flags.h"
#include "cli/job_client.h"
#include "cli/job_table.h"
#include "cli/process_flags.h"
#include "cli/progress.h"
#include "job/file/job_file.h"
#include "runtime/base/hash.h"
#include "runtime/base/log.h"
#include "runtime/base/proto_json.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "services/jobs/job_state.h"

namespace cohort {
namespace {

using Stub = JobClient::Stub;

struct Flags {
  std::string server = "127.0.0.1:7000";
  AccessFlags access;
  double timeout = 10;
  bool json = false;

  std::string id;
  std::filesystem::path path;
  std::vector<std::string> overrides, axes;
  int priority = 0;
  double weight = 0;
  std::string request_id;
  std::vector<std::string> states;
  std::string sweep, user;
  int limit = 0;
  double reconnect = 600;
  bool force = false;
  bool output = false;
  bool is_backup = false;
};

Flags& DefineClient(Command& command, absl::Status (*body)(const JobClient&, const Flags&)) {
  auto& flags = command.Keep<Flags>();
  command.Add("--server", &flags.server, "The learner's address",
              {.value_name = "HOST:PORT", .environment = "COHORT_SERVER"});
  command.Add("--timeout", &flags.timeout, "How long to wait for the learner's answer",
              {.value_name = "SECONDS", .range = {0.1, 86400}});
  command.Add("--json", &flags.json, "Print JSON");
  flags.access.AddClientFlags(command);
  command.Run([&flags, body]() -> absl::Status {
    ASSIGN_OR_RETURN(const ClientAccess access, flags.access.Client(flags.server));
    ASSIGN_OR_RETURN(const JobClient client,
                     JobClient::Create(flags.server, access, absl::Seconds(flags.timeout)));
    return body(client, flags);
  });
  return flags;
}

void AddId(Command& command, Flags& flags) {
  command.Add("ID", &flags.id, "The job, as `cohort submit` printed it");
}

void AddJobFile(Command& command, Flags& flags) {
  command.Add("JOB", &flags.path, "The job file. Its paths start at the service's data root");
  AddSetFlag(command, flags.overrides);
}

std::string JsonLine(const google::protobuf::Message& message) {
  return DumpJson(ToJson(message, /*all_fields=*/true));
}

std::string StateLine(const v1::Job& job) { return job.id() + ": " + StateName(job.state()); }

// For a state that may last.
void ExplainWait(const v1::Job& job) {
  if (job.state() == v1::Job::PAUSED) LogInfo("waiting for `cohort resume ", job.id(), "`");
  if (job.state() == v1::Job::QUEUED)
    LogInfo("waiting for its turn. `cohort jobs` shows the queue.");
}

// Makes what checks it can of a whole sweep before any of it is queued.
absl::Status ValidateAll(const JobClient& client, const std::vector<v1::JobSpec>& specs,
                         bool may_be_repeat) {
  for (const v1::JobSpec& spec : specs) {
    v1::ValidateJobRequest request;
    *request.mutable_spec() = spec;
    const absl::Status status = client.Call(&Stub::ValidateJob, request).status();
    // These two may come of an earlier try of the same sweep, and SubmitJob knows.
    if (!may_be_repeat || (!absl::IsAlreadyExists(status) && !absl::IsResourceExhausted(status)))
      RETURN_IF_ERROR(WithContext(status, spec.run_name()));
  }
  return absl::OkStatus();
}

absl::Status Submit(const JobClient& client, const Flags& flags) {
  ASSIGN_OR_RETURN(const auto specs, ReadSweep(ReadJob, flags.path, flags.overrides, flags.axes));
  const std::string id = flags.request_id.empty() ? RandomHex(16) : flags.request_id;
  const bool is_sweep = !flags.axes.empty();
  v1::SubmitJobRequest request;
  request.set_priority(flags.priority);
  request.set_weight(flags.weight);
  if (is_sweep) {
    RETURN_IF_ERROR(ValidateAll(client, specs, !flags.request_id.empty()));
    request.set_sweep(absl::StrCat("sweep-", absl::Hex(Checksum(id) >> 32, absl::kZeroPad8)));
  }
  for (size_t i = 0; i < specs.size(); ++i) {
    *request.mutable_spec() = specs[i];
    request.set_request_id(is_sweep ? absl::StrCat(id, "/", i) : id);
    const absl::StatusOr<v1::Job> job = client.Call(&Stub::SubmitJob, request);
    if (!job.ok() && (i > 0 || absl::IsUnavailable(job.status()))) {
      return {job.status().code(),
              absl::StrCat(job.status().message(), "\nTo try again without queueing ",
                           is_sweep ? "a" : "the", " job twice, pass --request-id ", id)};
    }
    RETURN_IF_ERROR(job.status());
    PrintLine(flags.json ? JsonLine(*job) : job->id());
  }
  if (is_sweep) LogInfo("compare them with `cohort jobs --sweep ", request.sweep(), "`");
  return absl::OkStatus();
}

absl::Status Validate(const JobClient& client, const Flags& flags) {
  v1::ValidateJobRequest request;
  ASSIGN_OR_RETURN(*request.mutable_spec(), ReadJob(flags.path, flags.overrides));
  ASSIGN_OR_RETURN(const v1::JobSpec spec, client.Call(&Stub::ValidateJob, request));
  PrintLine(flags.json ? JsonLine(spec) : absl::StripTrailingAsciiWhitespace(JobToYaml(spec)));
  return absl::OkStatus();
}

absl::Status ShowJob(const JobClient& client, const Flags& flags) {
  v1::ListJobsResponse list;
  v1::Job& job = *list.add_jobs();
  ASSIGN_OR_RETURN(job, client.Get(flags.id));
  if (flags.json) {
    PrintLine(JsonLine(job));
  } else {
    PrintJobTable(list);
    PrintLine("\noutput: " + OneLine(job.spec().output_dir()));
    if (!job.sweep().empty()) PrintLine("sweep: " + OneLine(job.sweep()));
    PrintLine(absl::StrCat("used: ", Counted(job.usage().generated_tokens(), "generated token"),
                           ", ", Counted(job.usage().trained_tokens(), "trained token"), " and ",
                           ShortDuration(job.usage().gpu_seconds()), " of GPU time"));
    if (job.state() == v1::Job::FAILED) PrintLine("error: " + Hanging(job.error()));
  }
  return absl::OkStatus();
}

absl::Status Jobs(const JobClient& client, const Flags& flags) {
  if (!flags.id.empty()) return ShowJob(client, flags);
  v1::ListJobsRequest request;
  request.set_sweep(flags.sweep);
  request.set_user(flags.user);
  for (const std::string& name : flags.states) {
    v1::Job::State state;
    COHORT_CHECK(v1::Job::State_Parse(absl::AsciiStrToUpper(name), &state));
    request.add_states(state);
  }
  const int limit = flags.limit == 0 ? std::numeric_limits<int>::max() : flags.limit;
  v1::ListJobsResponse list;
  do {
    request.set_page_size(limit - list.jobs_size());
    ASSIGN_OR_RETURN(const v1::ListJobsResponse page, client.Call(&Stub::ListJobs, request));
    list.mutable_jobs()->MergeFrom(page.jobs());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty() && list.jobs_size() < limit);
  if (flags.json) {
    PrintLine(JsonLine(list));
  } else {
    flags.sweep.empty() ? PrintJobTable(list) : PrintComparison(list);
  }
  return absl::OkStatus();
}

absl::Status Watch(const JobClient& client, const Flags& flags) {
  ProgressPrinter progress;
  const auto show = [&](const v1::WatchJobResponse& update) {
    if (flags.json) return PrintLine(JsonLine(update));
    update.has_job() ? PrintLine(StateLine(update.job())) : progress.Print(update.event());
    if (update.has_job()) ExplainWait(update.job());
  };
  ASSIGN_OR_RETURN(const v1::Job job, client.Watch(flags.id, absl::Seconds(flags.reconnect), show));
  if (job.state() == v1::Job::CANCELLED) {
    return absl::CancelledError(
        absl::StrCat("the job was cancelled. `cohort resume ", job.id(), "` goes on with it."));
  }
  return {static_cast<absl::StatusCode>(job.error_code()), job.error()};
}

template <typename Request, auto method>
absl::Status ChangeState(const JobClient& client, const Flags& flags) {
  Request request;
  request.set_id(flags.id);
  ASSIGN_OR_RETURN(const v1::Job job, client.Call(method, request));
  PrintLine(flags.json ? JsonLine(job) : StateLine(job));
  return absl::OkStatus();
}

absl::Status Delete(const JobClient& client, const Flags& flags) {
  v1::DeleteJobRequest request;
  request.set_id(flags.id);
  request.set_output(flags.output);
  ASSIGN_OR_RETURN(const v1::Job job, client.Call(&Stub::DeleteJob, request));
  PrintLine(flags.json ? JsonLine(job) : job.id() + ": deleted");
  if (!flags.output) LogInfo("its output stays in ", job.spec().output_dir());
  return absl::OkStatus();
}

absl::Status Usage(const JobClient& client, const Flags& flags) {
  ASSIGN_OR_RETURN(const auto usage, client.Call(&Stub::GetUsage, v1::GetUsageRequest()));
  flags.json ? PrintLine(JsonLine(usage)) : PrintUsage(usage);
  return absl::OkStatus();
}

absl::Status Download(const JobClient& client, const Flags& flags) {
  ASSIGN_OR_RETURN(const auto paths, flags.is_backup
                                         ? client.BackUp(flags.path, flags.force)
                                         : client.Download(flags.id, flags.path, flags.force));
  Json json;
  for (const std::filesystem::path& path : paths) {
    json["files"].push_back(path.filename().string());
    if (!flags.json) PrintLine(path.string());
  }
  if (flags.json) PrintLine(DumpJson(json));
  return absl::OkStatus();
}

}  // namespace

void DefineSubmit(Command& command) {
  Flags& flags = DefineClient(command, Submit);
  AddJobFile(command, flags);
  AddSweepFlag(command, flags.axes);
  command.Add("--weight", &flags.weight,
              "Its share of the learners against your other jobs. 0 is 1", {.range = {0, 1000}});
  command.Add("--priority", &flags.priority, "A higher one runs first");
  command.Add("--request-id", &flags.request_id, "Submitting again under it queues no second job");
}

void DefineValidate(Command& command) { AddJobFile(command, DefineClient(command, Validate)); }

void DefineJobs(Command& command) {
  Flags& flags = DefineClient(command, Jobs);
  command.Add("ID", &flags.id, "Show only this job, with its error", {.optional = true});
  std::vector<std::string> states;
  for (int state = v1::Job::QUEUED; state <= v1::Job::State_MAX; ++state) {
    states.push_back(StateName(static_cast<v1::Job::State>(state)));
  }
  command.Add("--state", &flags.states, "Only jobs in this state. May be repeated",
              {.choices = states});
  command.Add("--sweep", &flags.sweep, "Compare the jobs of this sweep", {.value_name = "NAME"});
  command.Add("--user", &flags.user, "Only this user's jobs", {.value_name = "NAME"});
  command.Add("--limit", &flags.limit, "Only the newest jobs. 0 is all", {.range = {0, 1e9}});
}

void DefineWatch(Command& command) {
  Flags& flags = DefineClient(command, Watch);
  AddId(command, flags);
  command.Add("--reconnect", &flags.reconnect, "How long to wait for a lost learner",
              {.value_name = "SECONDS", .range = {0, 1e9}});
}

void DefineCancel(Command& command) {
  AddId(command, DefineClient(command, ChangeState<v1::CancelJobRequest, &Stub::CancelJob>));
}

void DefinePause(Command& command) {
  AddId(command, DefineClient(command, ChangeState<v1::PauseJobRequest, &Stub::PauseJob>));
}

void DefineResume(Command& command) {
  AddId(command, DefineClient(command, ChangeState<v1::ResumeJobRequest, &Stub::ResumeJob>));
}

void DefineDelete(Command& command) {
  Flags& flags = DefineClient(command, Delete);
  AddId(command, flags);
  command.Add("--output", &flags.output, "Also delete its adapter, checkpoints and logs");
}

void DefineUsage(Command& command) { DefineClient(command, Usage); }

void DefineBackup(Command& command) {
  Flags& flags = DefineClient(command, Download);
  flags.is_backup = true;
  command.Add("DIR", &flags.path, "The folder for the copy, which can serve as a --state-dir");
  command.Add("--force", &flags.force, "Replace a copy that is there");
}

void DefineDownload(Command& command) {
  Flags& flags = DefineClient(command, Download);
  AddId(command, flags);
  command.Add("DIR", &flags.path, "The folder for the adapter's files");
  command.Add("--force", &flags.force, "Replace files that are there");
}

}  // namespace cohort
