#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "runtime/base/files.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "services/cli/process_flags.h"
#include "services/cli/stop_signal.h"
#include "services/node/job_plan.h"
#include "services/node/local_cluster.h"
#include "services/spec/job_file.h"
#include "services/workloads/workloads.h"

namespace cohort {
namespace {

struct BenchFlags {
  std::string workload;
  int steps = 5;
  int warmup = 2;
  fs::path keep;
  double tflops = 0;
  double tb_per_s = 0;
  std::vector<std::string> overrides;
  bool json = false;
  LocalClusterOptions cluster;
};

// The least time that a step can take on a card with these ceilings, if its two halves take turns.
absl::StatusOr<Prediction> Floor(v1::JobSpec spec, const BenchFlags& flags) {
  constexpr Efficiency kIdeal = {1, 1, 1, 0, 0, 0, false};
  spec.set_max_staleness(0);
  const Card card{int64_t{1} << 50, flags.tflops * 1e12, flags.tb_per_s * 1e12};
  ASSIGN_OR_RETURN(const Plan plan, PlanJob(spec, card, kIdeal));
  return plan.Predict({});
}

absl::Status Bench(BenchFlags& flags) {
  ASSIGN_OR_RETURN(const TemporaryFolder scratch, TemporaryFolder::Create());
  const fs::path folder = flags.keep.empty() ? scratch.path() : flags.keep;
  // Generation that runs ahead drains in the last steps, which would flatter them.
  constexpr int kMostStale = 2;
  ASSIGN_OR_RETURN(v1::JobSpec spec,
                   WriteWorkload(flags.workload, flags.warmup + flags.steps + kMostStale, folder));
  RETURN_IF_ERROR(WriteFileAtomically(folder / "job.yaml", JobToYaml(spec)));
  ASSIGN_OR_RETURN(spec, LoadJob(folder / "job.yaml", flags.overrides));
  spec.set_max_steps(flags.warmup + flags.steps + spec.max_staleness());
  spec.set_output_dir(scratch.path() / "run");

  std::map<std::string, std::vector<double>> timed;
  int64_t peak_bytes = 0;
  const Cluster* cluster = nullptr;
  const auto record = [&](const v1::JobEvent& event) {
    if (event.has_warning()) LogWarning(event.warning());
    const int step = event.step().step();
    if (step <= flags.warmup || step > flags.warmup + flags.steps) return;
    for (const auto& [name, value] : event.step().values()) timed[name].push_back(value);
    const v1::ClusterStatus status = cluster->status();
    for (const auto& rank : status.ranks())
      peak_bytes = std::max(peak_bytes, rank.memory().gpu_peak_bytes());
    for (const auto& worker : status.workers())
      peak_bytes = std::max(peak_bytes, worker.memory().gpu_peak_bytes());
    for (const auto& worker : status.workers()) timed["swap"].push_back(worker.swap_seconds());
  };
  flags.cluster.log_json = LogJsonRequested();
  const JobControl control{StopOnSignal(), record};
  RETURN_IF_ERROR(WithLocalCluster(flags.cluster, spec, control.stop_requested,
                                   [&](LeaderNode& leader, Monitor& monitor) {
                                     cluster = &leader.cluster();
                                     return leader.Train("bench", spec, control, monitor);
                                   }));

  const auto median = [&](const char* name) -> double {
    std::vector<double>& values = timed[name];
    if (values.empty()) return NAN;
    std::ranges::sort(values);
    return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
  };
  Json result = {{"workload", flags.workload},
                 {"step_s", median("step_time")},
                 {"rollout_s", median("time/rollout")},
                 {"learn_s", median("time/learn")},
                 {"sync_s", median("time/sync")},
                 {"swap_s", median("swap")},
                 {"tokens_per_s", median("tokens_per_second")},
                 {"logprob_gap", median("logprob_gap")},
                 {"peak_gpu_gib", static_cast<double>(peak_bytes) / (1 << 30)},
                 {"step_times_s", timed["step_time"]}};
  if (flags.tflops > 0 && flags.tb_per_s > 0) {
    ASSIGN_OR_RETURN(const Prediction floor, Floor(spec, flags));
    result.update({{"floor_s", floor.step},
                   {"rollout_floor_s", floor.rollout},
                   {"learn_floor_s", floor.learn}});
    if (!flags.json)
      PrintLine(absl::StrFormat("floor: %.3g s a step (rollout %.3g, learn %.3g)", floor.step,
                                floor.rollout, floor.learn));
  }
  PrintLine(flags.json ? DumpJson(result)
                       : absl::StrFormat(
                             "%s: %.3g s a step (rollout %.3g, learn %.3g, sync %.3g), %.0f "
                             "tokens/s, %.1f GiB of GPU memory at most. Medians of %d steps.",
                             flags.workload, median("step_time"), median("time/rollout"),
                             median("time/learn"), median("time/sync"), median("tokens_per_second"),
                             result["peak_gpu_gib"].get<double>(), flags.steps));
  return absl::OkStatus();
}

}  // namespace

void DefineBench(Command& command) {
  auto& flags = command.Keep<BenchFlags>();
  command.Argument("WORKLOAD", &flags.workload, "What to time").OneOf(WorkloadNames());
  command.Option("--steps", &flags.steps, "How many steps to time").Between(1, 1000);
  command.Option("--warmup", &flags.warmup, "How many steps to run before those").Between(0, 1000);
  command.Option("--keep", &flags.keep,
                 "Write the model's config, the rows and the job to this folder");
  command.Option("--tflops", &flags.tflops,
                 "The GPU's bfloat16 matrix rate, to work out the floor");
  command.Option("--tb-per-s", &flags.tb_per_s,
                 "The GPU's copy rate, read plus written, for the same");
  AddSetFlag(command, flags.overrides);
  command.Flag("--json", &flags.json, "Print one JSON object");
  AddLocalClusterFlags(command, flags.cluster.process, flags.cluster.layout);
  command.Run([&flags] { return Bench(flags); });
}

}  // namespace cohort
