#include <algorithm>

#include "absl/strings/str_format.h"
#include "cli/export/trained_adapter.h"
#include "cli/process_flags.h"
#include "cli/stop_signal.h"
#include "job/file/job_file.h"
#include "job/methods.h"
#include "learner/leader/evaluator.h"
#include "model/hub/hub.h"
#include "runtime/base/files.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "services/node/local_cluster.h"

namespace cohort {
namespace {

struct EvalFlags {
  fs::path job;
  fs::path adapter;
  std::vector<std::string> overrides;
  fs::path completions;
  bool allow_other_base = false;
  bool json = false;
  LocalClusterOptions cluster;
};

// Has the job start from the adapter, as that was trained. Returns the adapter's step.
absl::StatusOr<int> StartFromAdapter(const EvalFlags& flags, v1::JobSpec& spec,
                                     const std::function<bool()>& cancelled) {
  ASSIGN_OR_RETURN(const TrainedAdapter adapter, FindTrainedAdapter(flags.adapter));
  const v1::AdapterRecord& record = adapter.record;
  spec.clear_lora();
  spec.mutable_lora()->set_init_from(adapter.folder);
  spec.mutable_lora()->set_allow_other_base(true);  // The check below names the flag instead.
  if (record.model() == spec.model() && !spec.has_model_revision() &&
      !record.model_revision().empty()) {
    spec.set_model_revision(record.model_revision());
  }
  if (!record.warning().empty()) LogWarning(record.warning());
  if (!flags.allow_other_base && !spec.benchmark().random_weights()) {
    ASSIGN_OR_RETURN(const ModelFolder base,
                     FindModel(spec.model(), {spec.model_revision(), /*weights=*/true, cancelled}));
    RETURN_IF_ERROR(CheckBase(adapter, base.path, cancelled));
  }
  return record.step();
}

absl::Status Evaluate(EvalFlags& flags) {
  ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJob(flags.job, flags.overrides));
  if (!spec.has_eval())
    return InputError("the job has no held-out rows. Add eval: {path: test.jsonl}.");
  if (!flags.completions.empty()) {
    if (!Generates(spec))
      return InputError(
          "--completions needs rewards, since an sft job without them samples nothing");
    if (IsTaken(flags.completions))
      return InputError(flags.completions.string(), " exists. Give a new file.");
    RETURN_IF_ERROR(CreateFolders(fs::absolute(flags.completions).parent_path()));
  }
  spec.set_log_completions(!flags.completions.empty());
  const std::function<bool()> stop = StopOnSignal();
  ASSIGN_OR_RETURN(const int step, flags.adapter.empty() ? 0 : StartFromAdapter(flags, spec, stop));
  if (flags.allow_other_base) spec.mutable_lora()->set_allow_other_base(true);
  spec.set_max_staleness(0);
  LayoutOptions& layout = flags.cluster.layout;
  // Nothing is learned, so one process does unless more are asked for.
  if (layout.learner_gpus.empty() && layout.rollout_gpus.empty()) {
    layout.learners = std::max(layout.learners, 1);
    layout.workers = std::max(layout.workers, 0);
  }
  Evaluation evaluation;
  flags.cluster.log_json = LogJsonRequested();
  const JobControl control{stop, [](const v1::JobEvent& event) {
                             if (event.has_warning()) LogWarning(event.warning());
                           }};
  RETURN_IF_ERROR(WithLocalCluster(flags.cluster, spec, control.stop_requested,
                                   [&](LeaderNode& leader, Monitor&) -> absl::Status {
                                     ASSIGN_OR_RETURN(evaluation, EvaluateJob(leader.cluster(),
                                                                              spec, step, control));
                                     return absl::OkStatus();
                                   }));
  const Metrics& metrics = evaluation.metrics;
  if (flags.json) {
    PrintLine(DumpJson(metrics));
  } else {
    for (const auto& [name, value] : metrics) PrintLine(absl::StrFormat("%-40s %.4g", name, value));
  }
  return flags.completions.empty() ? absl::OkStatus()
                                   : WriteNewFile(flags.completions, evaluation.completions);
}

}  // namespace

void DefineEval(Command& command) {
  auto& flags = command.Keep<EvalFlags>();
  command.Add("JOB", &flags.job, "The job file, for the model, the held-out rows and the rewards");
  command.Add(
      "--adapter", &flags.adapter,
      "A run, a checkpoint or a PEFT folder. Without it, the policy that the job starts from");
  command.Add("--allow-other-base", &flags.allow_other_base,
              "Go on if the adapter was trained on another model");
  command.Add("--completions", &flags.completions,
              "Write each completion and its scores to this new file, as JSON lines");
  AddSetFlag(command, flags.overrides);
  command.Add("--json", &flags.json, "Print one JSON object");
  AddLocalClusterFlags(command, flags.cluster.process, flags.cluster.layout);
  AddPythonFlag(command, flags.cluster.python);
  command.Run([&flags] { return Evaluate(flags); });
}

}  // namespace cohort
