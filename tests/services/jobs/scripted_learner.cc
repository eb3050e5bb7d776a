// The job service over a runner that needs no model, for tests of the API and its clients.
// The clients are here too, since `cohort` takes most of a second to load LibTorch.
// A job's dataset.system_prompt is its script:
//   hold      after step 1, wait until the data root has a file named `release`
//   refuse    fail as wrong input does
//   fault     fail as a fault does

#include "absl/time/clock.h"
#include "cli/access_flags.h"
#include "cli/job_commands.h"
#include "cli/job_server_flags.h"
#include "cli/stop_signal.h"
#include "cohort/v1/event.pb.h"
#include "cohort/v1/job.pb.h"
#include "runtime/base/files.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/rpc/server.h"
#include "services/jobs/job_server.h"

namespace cohort {
namespace {

struct Flags {
  std::string listen;
  AccessFlags access;
  JobServerFlags jobs;
};

absl::Status Act(const v1::JobSpec& spec, JobControl& control, const fs::path& release) {
  const std::string& script = spec.dataset().system_prompt();
  if (script == "refuse") return InputError("row 3 is wrong");
  if (script == "fault") return Fault("the reward server is down");
  const fs::path output = spec.output_dir();
  RETURN_IF_ERROR(CreateFolders(output / "adapter"));
  for (int step = std::stoi(ReadFile(output / "step").value_or("0"));; ++step) {
    while (script == "hold" && step == 1 && !IsFile(release)) {
      if (control.stop_requested()) return absl::CancelledError("stopped");
      absl::SleepFor(absl::Milliseconds(5));
    }
    if (step >= spec.max_steps()) break;
    RETURN_IF_ERROR(WriteFileAtomically(output / "step", absl::StrCat(step + 1)));
    v1::JobEvent event;
    event.mutable_step()->set_step(step + 1);
    event.mutable_step()->set_total_steps(spec.max_steps());
    (*event.mutable_step()->mutable_values())["reward"] = 0.25 * (step + 1);
    control.report(event);
  }
  return WriteFileAtomically(output / "adapter/adapter_config.json", "{}");
}

absl::Status Serve(const Flags& flags) {
  const auto stop = StopOnSignal();
  ASSIGN_OR_RETURN(const auto options, flags.jobs.Complete(flags.access, flags.listen));
  ASSIGN_OR_RETURN(const auto jobs, JobServer::Open(options));
  ASSIGN_OR_RETURN(const auto server,
                   RpcServer::Start(flags.listen, options.access, {jobs->service()}));
  LogInfo("listening on ", server->address().ToString());
  const auto runner = [&](const v1::Job& job, JobControl& control) {
    return Act(job.spec(), control, options.admission.data_root / "release");
  };
  return jobs->Run(runner, stop);
}

void Define(Command& command) {
  auto& flags = command.Keep<Flags>();
  command.Add("--listen", &flags.listen, "");
  flags.access.AddServerFlags(command);
  AddJobServerFlags(command, flags.jobs);
  command.Run([&flags] { return Serve(flags); });
}

}  // namespace
}  // namespace cohort

int main(int argc, char** argv) {
  const cohort::CommandEntry commands[] = {
      {"learner", cohort::Define, ""},          {"submit", cohort::DefineSubmit, ""},
      {"validate", cohort::DefineValidate, ""}, {"jobs", cohort::DefineJobs, ""},
      {"watch", cohort::DefineWatch, ""},       {"pause", cohort::DefinePause, ""},
      {"resume", cohort::DefineResume, ""},     {"cancel", cohort::DefineCancel, ""},
      {"download", cohort::DefineDownload, ""}, {"delete", cohort::DefineDelete, ""},
      {"usage", cohort::DefineUsage, ""},       {"backup", cohort::DefineBackup, ""},
  };
  return cohort::RunCommandLine(commands, argc, argv);
}
