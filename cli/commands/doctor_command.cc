#include <algorithm>

#include "cli/command.h"
#include "cli/doctor/probes.h"
#include "cli/doctor/report.h"
#include "cli/process_flags.h"
#include "job/file/job_file.h"
#include "model/hub/settings.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/machine/readings.h"
#include "services/node/job_plan.h"

namespace cohort {
namespace {

struct DoctorFlags {
  fs::path job;
  std::vector<std::string> overrides;
  bool json = false;
  bool quick = false;
  fs::path readings;
  RankFlags rank;
  double timeout_seconds = 60;
  bool collective_rank = false;
};

absl::StatusOr<v1::MachineReadings> Examine(const DoctorFlags& flags, const fs::path& output) {
  ASSIGN_OR_RETURN(const RankEnvironment place, FindRank(flags.rank));
  v1::MachineReadings machine;
  *machine.mutable_host() = ReadHost({output, hub::Settings::FromEnvironment().cache});
  ReadGpus(machine);
  ReadLibraries(*machine.mutable_software());
  if (flags.quick) return machine;
  if (place.local_rank > 0 && !machine.gpus().empty()) {
    return InputError("start one doctor on each node, not one for each GPU");
  }
  // First, while this process has no CUDA context: a GPU in exclusive mode allows only one.
  *machine.mutable_collectives() =
      TimeCollectives(machine, place,
                      {fs::read_symlink("/proc/self/exe"), "doctor", "--collective-rank",
                       absl::StrCat("--timeout=", flags.timeout_seconds)},
                      absl::Seconds(flags.timeout_seconds));
  MeasureGpus(machine);
  return machine;
}

absl::Status RunDoctor(const DoctorFlags& flags) {
  if (flags.collective_rank) {
    ASSIGN_OR_RETURN(const RankEnvironment place, FindRank({}));
    return TimeCollectiveRank(place, absl::Seconds(flags.timeout_seconds));
  }
  std::optional<v1::JobSpec> job;
  if (!flags.job.empty()) {
    ASSIGN_OR_RETURN(job, LoadJob(flags.job, flags.overrides));
  } else if (!flags.overrides.empty()) {
    return InputError("--set needs a job file");
  }
  DoctorReport report;
  ASSIGN_OR_RETURN(report.machine, flags.readings.empty()
                                       ? Examine(flags, job ? job->output_dir() : ".")
                                       : LoadReadings(flags.readings));
  report.checks = Judge(report.machine);
  if (job) {
    ASSIGN_OR_RETURN(const CostModel plan, PlanJob(*job, CardOf(report.machine), Rows::kAll));
    report.forecast = ForecastJob(plan, report.machine);
    for (const Check& check : report.forecast->checks) report.checks.push_back(check);
  }
  PrintLine(flags.json ? report.ToJson() : report.ToText());
  const auto failed = std::ranges::find(report.checks, Verdict::kFail, &Check::verdict);
  if (failed == report.checks.end()) return absl::OkStatus();
  return failed->name == "job_memory" ? InputError("") : Fault("");
}

}  // namespace

void DefineDoctor(Command& command) {
  auto& flags = command.Keep<DoctorFlags>();
  command.Add("JOB", &flags.job, "A job file, to predict its memory and speed", {.optional = true});
  AddSetFlag(command, flags.overrides);
  command.Add("--json", &flags.json, "Print the checks and the readings as JSON");
  command.Add("--quick", &flags.quick, "Run nothing on the GPUs, as beside a running job");
  command.Add("--readings", &flags.readings, "Judge the machine whose --json output this is");
  command.Add("--rank", &flags.rank.rank, "This node's number, if no launcher gives it");
  command.Add("--world-size", &flags.rank.world_size, "The number of nodes, with a doctor each");
  command.Add("--master-addr", &flags.rank.master_address, "Node 0's host", {.value_name = "HOST"});
  command.Add("--master-port", &flags.rank.master_port, "The port where the doctors meet",
              {.range = {1, 65535}});
  command.Add("--timeout", &flags.timeout_seconds, "How long to wait for the other ranks",
              {.value_name = "SECONDS", .range = {1, 3600}});
  command.Add("--collective-rank", &flags.collective_rank, "", {.hidden = true});
  command.Run([&flags] { return RunDoctor(flags); });
}

}  // namespace cohort
