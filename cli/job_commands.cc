#include "cli/job_commands.h"

#include <google/protobuf/util/json_util.h>

#include <limits>

#include "cli/access_flags.h"
#include "cli/job_client.h"
#include "cli/job_table.h"
#include "cli/process_flags.h"
#include "cli/progress.h"
#include "job/file/job_file.h"
#include "runtime/base/hash.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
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
  std::vector<std::string> overrides;
  int priority = 0;
  std::string request_id;
  std::vector<std::string> states;
  int limit = 0;
  double reconnect = 600;
  bool force = false;
};

Flags& DefineClient(Command& command, absl::Status (*body)(const JobClient&, const Flags&)) {
  auto& flags = command.Keep<Flags>();
  command.Option("--server", &flags.server, "The learner's address")
      .ValueName("HOST:PORT")
      .Environment("COHORT_SERVER");
  command.Option("--timeout", &flags.timeout, "How long to wait for the learner's answer")
      .ValueName("SECONDS")
      .Between(0.1, 86400);
  command.Flag("--json", &flags.json, "Print JSON");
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
  command.Argument("ID", &flags.id, "The job, as `cohort submit` printed it");
}

void AddJobFile(Command& command, Flags& flags) {
  command.Argument("JOB", &flags.path, "The job file. Its paths start at the service's data root");
  AddSetFlag(command, flags.overrides);
}

std::string ToJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  options.always_print_primitive_fields = true;
  std::string json;
  COHORT_CHECK(google::protobuf::util::MessageToJsonString(message, &json, options).ok());
  return json;
}

std::string StateLine(const v1::Job& job) { return job.id() + ": " + StateName(job.state()); }

// For a state that may last.
void ExplainWait(const v1::Job& job) {
  if (job.state() == v1::Job::PAUSED) LogInfo("waiting for `cohort resume ", job.id(), "`");
  if (job.state() == v1::Job::QUEUED)
    LogInfo("waiting for its turn. `cohort jobs` shows the queue.");
}

absl::Status Submit(const JobClient& client, const Flags& flags) {
  v1::SubmitJobRequest request;
  ASSIGN_OR_RETURN(*request.mutable_spec(), ReadJob(flags.path, flags.overrides));
  request.set_priority(flags.priority);
  request.set_request_id(flags.request_id.empty() ? RandomHex(16) : flags.request_id);
  const absl::StatusOr<v1::Job> job = client.Call(&Stub::SubmitJob, request);
  if (absl::IsUnavailable(job.status())) {
    return Fault(job.status().message(), "\nTo try again without queueing the job twice, pass ",
                 "--request-id ", request.request_id());
  }
  if (job.ok()) PrintLine(flags.json ? ToJson(*job) : job->id());
  return job.status();
}

absl::Status Validate(const JobClient& client, const Flags& flags) {
  v1::ValidateJobRequest request;
  ASSIGN_OR_RETURN(*request.mutable_spec(), ReadJob(flags.path, flags.overrides));
  ASSIGN_OR_RETURN(const v1::JobSpec spec, client.Call(&Stub::ValidateJob, request));
  PrintLine(flags.json ? ToJson(spec) : absl::StripTrailingAsciiWhitespace(JobToYaml(spec)));
  return absl::OkStatus();
}

absl::Status ShowJob(const JobClient& client, const Flags& flags) {
  v1::ListJobsResponse list;
  v1::Job& job = *list.add_jobs();
  ASSIGN_OR_RETURN(job, client.Get(flags.id));
  if (flags.json) {
    PrintLine(ToJson(job));
  } else {
    PrintJobTable(list);
    PrintLine("\noutput: " + job.spec().output_dir());
    if (job.state() == v1::Job::FAILED) PrintLine("error: " + job.error());
  }
  return absl::OkStatus();
}

absl::Status Jobs(const JobClient& client, const Flags& flags) {
  if (!flags.id.empty()) return ShowJob(client, flags);
  v1::ListJobsRequest request;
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
  flags.json ? PrintLine(ToJson(list)) : PrintJobTable(list);
  return absl::OkStatus();
}

absl::Status Watch(const JobClient& client, const Flags& flags) {
  ProgressPrinter progress;
  const auto show = [&](const v1::WatchJobResponse& update) {
    if (flags.json) return PrintLine(ToJson(update));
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
  PrintLine(flags.json ? ToJson(job) : StateLine(job));
  return absl::OkStatus();
}

absl::Status Download(const JobClient& client, const Flags& flags) {
  ASSIGN_OR_RETURN(const auto paths, client.Download(flags.id, flags.path, flags.force));
  google::protobuf::Struct json;
  for (const std::filesystem::path& path : paths) {
    (*json.mutable_fields())["files"].mutable_list_value()->add_values()->set_string_value(
        path.filename());
    if (!flags.json) PrintLine(path.string());
  }
  if (flags.json) PrintLine(ToJson(json));
  return absl::OkStatus();
}

}  // namespace

void DefineSubmit(Command& command) {
  Flags& flags = DefineClient(command, Submit);
  AddJobFile(command, flags);
  command.Option("--priority", &flags.priority, "A higher one runs first");
  command.Option("--request-id", &flags.request_id,
                 "Submitting again under it queues no second job");
}

void DefineValidate(Command& command) { AddJobFile(command, DefineClient(command, Validate)); }

void DefineJobs(Command& command) {
  Flags& flags = DefineClient(command, Jobs);
  command.Argument("ID", &flags.id, "Show only this job, with its error").Optional();
  std::vector<std::string> states;
  for (int state = v1::Job::QUEUED; state <= v1::Job::State_MAX; ++state) {
    states.push_back(StateName(static_cast<v1::Job::State>(state)));
  }
  command.Option("--state", &flags.states, "Only jobs in this state. May be repeated")
      .OneOf(states);
  command.Option("--limit", &flags.limit, "Only the newest jobs. 0 is all").Between(0, 1e9);
}

void DefineWatch(Command& command) {
  Flags& flags = DefineClient(command, Watch);
  AddId(command, flags);
  command.Option("--reconnect", &flags.reconnect, "How long to wait for a lost learner")
      .ValueName("SECONDS")
      .Between(0, 1e9);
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

void DefineDownload(Command& command) {
  Flags& flags = DefineClient(command, Download);
  AddId(command, flags);
  command.Argument("DIR", &flags.path, "The folder for the adapter's files");
  command.Flag("--force", &flags.force, "Replace files that are there");
}

}  // namespace cohort
