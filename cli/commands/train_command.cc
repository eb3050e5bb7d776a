#include "cli/access_flags.h"
#include "cli/commands/local_sweep.h"
#include "cli/job_server_flags.h"
#include "cli/process_flags.h"
#include "cli/progress.h"
#include "cli/stop_signal.h"
#include "job/file/job_file.h"
#include "runtime/base/files.h"
#include "runtime/base/proto_json.h"
#include "runtime/base/status.h"
#include "services/node/local_cluster.h"

namespace cohort {
namespace {

struct TrainFlags {
  fs::path job;
  std::vector<std::string> overrides, sweep;
  JobLimits limits;
  LocalClusterOptions cluster;
  AccessFlags access;
  bool json = false;
};

absl::Status TrainOne(v1::JobSpec spec, const TrainFlags& flags) {
  ProgressPrinter progress;
  const JobControl control{StopOnSignal(), [&](const v1::JobEvent& event) {
                             flags.json ? PrintLine(DumpJson(ToJson(event)))
                                        : progress.Print(event);
                           }};
  RETURN_IF_ERROR(WithLocalCluster(flags.cluster, spec, control.stop_requested,
                                   [&](LeaderNode& leader, Monitor& monitor) {
                                     v1::Job job;
                                     job.set_id(fs::path(spec.output_dir()).filename());
                                     *job.mutable_spec() = spec;
                                     return leader.Train(job, control, monitor);
                                   }));
  v1::JobEvent done;
  done.set_phase("the adapter is in " + (fs::path(spec.output_dir()) / "adapter").string());
  control.report(done);
  return absl::OkStatus();
}

absl::Status Train(TrainFlags& flags) {
  ASSIGN_OR_RETURN(const auto specs, ReadSweep(LoadJob, flags.job, flags.overrides, flags.sweep));
  ASSIGN_OR_RETURN(flags.cluster.http_access, flags.access.Server(flags.cluster.http_address));
  flags.cluster.log_json = LogJsonRequested();
  const absl::Status status = flags.sweep.empty() ? TrainOne(specs[0], flags)
                                                  : TrainSweep(specs, flags.cluster, flags.limits,
                                                               flags.json, StopOnSignal());
  return absl::IsCancelled(status) ? Fault("stopped. Run the same command again to go on.")
                                   : status;
}

}  // namespace

void DefineTrain(Command& command) {
  auto& flags = command.Keep<TrainFlags>();
  command.Add("JOB", &flags.job, "The job file");
  AddSetFlag(command, flags.overrides);
  AddSweepFlag(command, flags.sweep);
  AddConcurrencyFlag(command, flags.limits);
  AddLocalClusterFlags(command, flags.cluster.process, flags.cluster.layout);
  command.Add("--json", &flags.json, "Print each event as a line of JSON");
  AddPythonFlag(command, flags.cluster.python);
  command.Add("--http", &flags.cluster.http_address, "Serve the page, /metrics and health here",
              {.value_name = "HOST:PORT"});
  flags.access.AddServerFlags(command);
  command.Run([&flags] { return Train(flags); });
}

}  // namespace cohort
