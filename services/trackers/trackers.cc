#include "services/trackers/trackers.h"

#include <fcntl.h>
#include <unistd.h>

#include "absl/time/clock.h"
#include "rewards/remote/python_server.h"
#include "runtime/base/hash.h"
#include "runtime/base/log.h"
#include "runtime/base/proto_json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Both take the working folder off the module path, where wandb/ would pass for the library.
constexpr char kFindModule[] = R"(import importlib.util, sys
sys.path[:] = filter(None, sys.path)
sys.exit(not importlib.util.find_spec(sys.argv[1]))
)";
constexpr char kSendEvents[] = R"(import sys
sys.path[:] = filter(None, sys.path)
from cohort._trackers.follow import main
main()
)";

absl::StatusOr<bool> HasModule(const std::string& python, const std::string& name) {
  ASSIGN_OR_RETURN(const File null, File::Open("/dev/null", O_WRONLY));
  ASSIGN_OR_RETURN(
      const auto process,
      Subprocess::Start({.arguments = {python, "-c", kFindModule, name}, .stderr_fd = null.fd()}));
  return process->Wait(absl::Minutes(1)) == 0;
}

// The URL of a reward server may hold a password.
Json SettingsToShow(v1::JobSpec job) {
  for (v1::RewardSpec& reward : *job.mutable_rewards()) {
    if (reward.has_http()) reward.clear_http();
  }
  return ToJson(job);
}

}  // namespace

absl::Status Trackers::Check(const v1::JobSpec& job, const std::string& given) {
  if (job.report_to().empty()) return absl::OkStatus();
  const std::string python = ChoosePython(given);
  ASSIGN_OR_RETURN(const bool has_package, HasModule(python, "cohort._trackers"));
  if (!has_package)
    return InputError("report_to needs Cohort's Python package. Install it with: ",
                      InstallCommand(python));
  for (const std::string& name : job.report_to()) {
    ASSIGN_OR_RETURN(const bool found, HasModule(python, name));
    if (found) continue;
    return InputError("report_to has ", name, ", which is not installed. Install it with: ", python,
                      " -m pip install ", name);
  }
  return absl::OkStatus();
}

Trackers::Trackers(const v1::JobSpec& job, OutputFolder& output, const std::string& python)
    : job_(job), output_(output), python_(ChoosePython(python)), attempt_(RandomHex(8)) {}

absl::Status Trackers::Begin() {
  begun_ = true;
  ASSIGN_OR_RETURN(const fs::path folder, output_.ClaimTrackersFolder());
  const int fresh = output_.resumed() ? 0 : O_TRUNC;
  ASSIGN_OR_RETURN(events_, File::Open(folder / kTrackerEvents,
                                       O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | fresh));
  ASSIGN_OR_RETURN(const int64_t size, events_->Size());
  if (size == 0) {
    Append({{"id", attempt_}});
  } else {
    RETURN_IF_ERROR(events_->Write("\n"));  // A crash may have left half a line.
  }
  Append(
      {{"resumed_from", output_.resumed() ? output_.resumed()->step() : 0},
       {"name", job_.has_run_name() ? job_.run_name() : folder.parent_path().filename().string()},
       {"settings", SettingsToShow(job_)}});
  for (const std::string& name : job_.report_to()) {
    ASSIGN_OR_RETURN(
        auto sender,
        Subprocess::Start({.arguments = {python_, "-c", kSendEvents, name, folder, attempt_},
                           .stdout_fd = STDERR_FILENO}));
    senders_.push_back(std::move(sender));
  }
  return absl::OkStatus();
}

void Trackers::Append(const Json& line) {
  const absl::Status status = events_ ? events_->Write(DumpJson(line) + "\n") : absl::OkStatus();
  if (status.ok()) return;
  LogWarning("the trackers get no more of this job: ", status.message());
  events_.reset();
}

void Trackers::Record(const v1::JobEvent& event) {
  if (job_.report_to().empty() ||
      !(event.has_step() || event.has_evaluation() || event.has_example()))
    return;
  if (const absl::Status status = begun_ ? absl::OkStatus() : Begin(); !status.ok())
    LogWarning("the trackers could not start: ", status.message());
  Json line = ToJson(event);
  line["time"] = absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch());
  Append(line);
}

void Trackers::End(const absl::Status& status) {
  // A finished job that is run again sends what a tracker had missed.
  if (!begun_ && status.ok() && !job_.report_to().empty()) Begin().IgnoreError();
  const bool stopped = absl::IsCancelled(status);
  Append({{"end", status.ok() ? "finished"
                  : stopped   ? "stopped"
                              : "failed"},
          {"attempt", attempt_}});
  const absl::Time deadline = absl::Now() + absl::Seconds(stopped ? 10 : 60);
  for (int i = 0; i < std::ssize(senders_); ++i) {
    if (senders_[i]->Wait(deadline - absl::Now()) == 0) continue;
    LogWarning(job_.report_to(i), " may lack some steps. Run the job again to send them.");
  }
  senders_.clear();
}

}  // namespace cohort
