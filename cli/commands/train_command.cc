#include "cli/access_flags.h"
#include "cli/process_flags.h"
#include "cli/progress.h"
#include "cli/stop_signal.h"
#include "job/file/job_file.h"
#include "learner/output/adapter_record.h"
#include "runtime/base/files.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "services/node/local_cluster.h"

namespace cohort {
namespace {

struct TrainFlags {
  fs::path job;
  std::vector<std::string> overrides;
  LocalClusterOptions cluster;
  AccessFlags access;
  bool json = false;
};

absl::Status Train(TrainFlags& flags) {
  ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJob(flags.job, flags.overrides));
  ASSIGN_OR_RETURN(flags.cluster.http_access, flags.access.Server(flags.cluster.http_address));
  ProgressPrinter progress;
  flags.cluster.log_json = LogJsonRequested();
  const JobControl control{StopOnSignal(), [&](const v1::JobEvent& event) {
                             flags.json ? PrintLine(DumpJson(*ParseJson(ToJsonFile(event))))
                                        : progress.Print(event);
                           }};
  const absl::Status status = WithLocalCluster(
      flags.cluster, spec, control.stop_requested, [&](LeaderNode& leader, Monitor& monitor) {
        return leader.Train(fs::path(spec.output_dir()).filename(), spec, control, monitor);
      });
  if (absl::IsCancelled(status)) return Fault("stopped. Run the same command again to go on.");
  RETURN_IF_ERROR(status);
  v1::JobEvent done;
  done.set_phase("the adapter is in " + (fs::path(spec.output_dir()) / "adapter").string());
  control.report(done);
  return absl::OkStatus();
}

}  // namespace

void DefineTrain(Command& command) {
  auto& flags = command.Keep<TrainFlags>();
  command.Argument("JOB", &flags.job, "The job file");
  AddSetFlag(command, flags.overrides);
  AddLocalClusterFlags(command, flags.cluster.process, flags.cluster.layout);
  command.Flag("--json", &flags.json, "Print each event as a line of JSON");
  AddPythonFlag(command, flags.cluster.python);
  command.Option("--http", &flags.cluster.http_address, "Serve the page, /metrics and health here")
      .ValueName("HOST:PORT");
  flags.access.AddServerFlags(command);
  command.Run([&flags] { return Train(flags); });
}

}  // namespace cohort
