#include <algorithm>

#include "absl/strings/str_format.h"
#include "learner/leader/evaluator.h"
#include "runtime/base/files.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "services/cli/process_flags.h"
#include "services/cli/stop_signal.h"
#include "services/node/local_cluster.h"
#include "services/spec/job_file.h"

namespace cohort {
namespace {

struct EvalFlags {
  fs::path job;
  fs::path adapter;
  std::vector<std::string> overrides;
  bool json = false;
  LocalClusterOptions cluster;
};

absl::Status Evaluate(EvalFlags& flags) {
  ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJob(flags.job, flags.overrides));
  if (!spec.has_eval())
    return InputError("the job has no held-out rows. Add eval: {path: test.jsonl}.");
  if (!flags.adapter.empty()) {
    const bool is_run = IsFolder(flags.adapter / "adapter");
    spec.clear_lora();
    spec.mutable_lora()->set_init_from(
        fs::absolute(is_run ? flags.adapter / "adapter" : flags.adapter));
  }
  spec.set_max_staleness(0);
  LayoutOptions& layout = flags.cluster.layout;
  // Nothing is learned, so one process does unless more are asked for.
  if (layout.learner_gpus.empty() && layout.rollout_gpus.empty()) {
    layout.learners = std::max(layout.learners, 1);
    layout.workers = std::max(layout.workers, 0);
  }
  Figures figures;
  flags.cluster.log_json = LogJsonRequested();
  const JobControl control{StopOnSignal(), [](const v1::JobEvent& event) {
                             if (event.has_warning()) LogWarning(event.warning());
                           }};
  RETURN_IF_ERROR(WithLocalCluster(flags.cluster, spec, control.stop_requested,
                                   [&](LeaderNode& leader, Monitor&) -> absl::Status {
                                     ASSIGN_OR_RETURN(figures,
                                                      EvaluateJob(leader.cluster(), spec, control));
                                     return absl::OkStatus();
                                   }));
  if (flags.json) {
    PrintLine(DumpJson(figures));
  } else {
    for (const auto& [name, value] : figures) PrintLine(absl::StrFormat("%-40s %.4g", name, value));
  }
  return absl::OkStatus();
}

}  // namespace

void DefineEval(Command& command) {
  auto& flags = command.Keep<EvalFlags>();
  command.Argument("JOB", &flags.job,
                   "The job file, for the model, the held-out rows and the rewards");
  command.Option(
      "--adapter", &flags.adapter,
      "A run, a checkpoint or a PEFT folder. Without it, the policy that the job starts from");
  AddSetFlag(command, flags.overrides);
  command.Flag("--json", &flags.json, "Print one JSON object");
  AddLocalClusterFlags(command, flags.cluster.process, flags.cluster.layout);
  AddPythonFlag(command, flags.cluster.python);
  command.Run([&flags] { return Evaluate(flags); });
}

}  // namespace cohort
