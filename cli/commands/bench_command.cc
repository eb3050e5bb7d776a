#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "cli/bench/profile.h"
#include "cli/bench/workloads.h"
#include "cli/process_flags.h"
#include "cli/stop_signal.h"
#include "job/choice_settings.h"
#include "job/file/job_file.h"
#include "kernels/cpu/ceilings.h"
#include "kernels/cpu/instructions.h"
#include "runtime/base/files.h"
#include "runtime/base/host.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"
#include "services/node/job_plan.h"
#include "services/node/local_cluster.h"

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
  bool profile = false;
  LocalClusterOptions cluster;
};

// The ceilings that were given, or else a CPU's own for the job's type. None for a GPU's job.
absl::StatusOr<std::optional<Card>> CeilingsFor(v1::JobSpec& spec, const BenchFlags& flags,
                                                Json& result) {
  constexpr int64_t kAmpleBytes = int64_t{1} << 50;
  if (flags.tflops > 0 && flags.tb_per_s > 0)
    return Card{kAmpleBytes, flags.tflops * 1e12, flags.tb_per_s * 1e12};
  const ProcessOptions& process = flags.cluster.process;
  if (flags.steps == 0 || process.device.starts_with("cuda")) return std::nullopt;
  ASSIGN_OR_RETURN(const Gpus gpus, process.device == "cpu" ? Gpus() : FindGpus());
  if (gpus.count > 0) return std::nullopt;
  ResolveDtype(spec, kernels::cpu::GetInstructions().bfloat16);
  SetCpuThreads(process.threads > 0 ? process.threads : UsableCpus());
  const auto [flops, bandwidth] = kernels::cpu::MeasureCeilings(
      Chosen<Dtype>(kDtypes, spec.dtype()) == Dtype::kBFloat16 ? at::kBFloat16 : at::kFloat);
  result["tflops"] = flops / 1e12;
  result["tb_per_s"] = bandwidth / 1e12;
  return Card{
      .memory_bytes = kAmpleBytes, .flops = flops, .bandwidth = bandwidth, .float32_slowdown = 1};
}

// The least time that a step can take under the ceilings, if its two halves take turns.
absl::Status AddFloor(v1::JobSpec spec, const BenchFlags& flags, Json& result) {
  ASSIGN_OR_RETURN(const std::optional<Card> card, CeilingsFor(spec, flags, result));
  if (!card) return absl::OkStatus();
  spec.set_max_staleness(0);
  ASSIGN_OR_RETURN(const CostModel plan, PlanJob(spec, *card, Rows::kSample, kIdeal));
  const Prediction floor = plan.Predict({});
  result["floor_s"] = floor.step;
  result["rollout_floor_s"] = floor.rollout;
  result["learn_floor_s"] = floor.learn;
  if (result.contains("step_s"))
    result["times_floor"] = result["step_s"].get<double>() / floor.step;
  return absl::OkStatus();
}

struct TimedStep {
  absl::Time begin;
  double seconds = 0;
};

struct StepProfile {
  std::vector<ProfileEntry> entries;
  double seconds = 0;
};

absl::StatusOr<StepProfile> ProfileMedian(std::vector<TimedStep> steps, const fs::path& folder) {
  std::ranges::sort(steps, {}, &TimedStep::seconds);
  const auto [begin, seconds] = steps.at((steps.size() - 1) / 2);
  ASSIGN_OR_RETURN(auto entries, ReadProfile(folder, begin, begin + absl::Seconds(seconds)));
  return StepProfile{std::move(entries), seconds};
}

absl::Status AddTimes(v1::JobSpec spec, const BenchFlags& flags, Json& result,
                      StepProfile& profile) {
  std::vector<TimedStep> steps;
  absl::Time step_began;
  std::map<std::string, std::vector<double>> timed;
  int64_t peak_bytes = 0;
  const Cluster* cluster = nullptr;
  const auto record = [&](const v1::JobEvent& event) {
    if (event.has_warning()) LogWarning(event.warning());
    if (event.has_evaluation()) step_began = absl::Now();
    if (!event.has_step()) return;
    // Each step begins where the last one ended.
    const TimedStep times = {step_began, event.step().values().at("step_time")};
    step_began += absl::Seconds(times.seconds);
    const int step = event.step().step();
    if (step <= flags.warmup || step > flags.warmup + flags.steps) return;
    steps.push_back(times);
    for (const auto& [name, value] : event.step().values()) timed[name].push_back(value);
    const v1::ClusterStatus status = cluster->status();
    for (const v1::RankStatus& rank : status.ranks()) {
      peak_bytes = std::max(peak_bytes, rank.memory().gpu_peak_bytes());
    }
    for (const v1::WorkerStatus& worker : status.workers()) {
      peak_bytes = std::max(peak_bytes, worker.memory().gpu_peak_bytes());
      timed["swap"].push_back(worker.swap_seconds());
    }
  };
  const JobControl control{.stop_requested = StopOnSignal(), .report = record, .loaded = [&] {
                             step_began = absl::Now();
                           }};
  const auto train = [&](LeaderNode& leader, Monitor& monitor) -> absl::Status {
    cluster = &leader.cluster();
    v1::Job job;
    job.set_id("bench");
    *job.mutable_spec() = spec;
    RETURN_IF_ERROR(leader.Train(job, control, monitor));
    if (!flags.profile) return absl::OkStatus();
    ASSIGN_OR_RETURN(profile, ProfileMedian(steps, flags.cluster.process.profile_folder));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(WithLocalCluster(flags.cluster, spec, control.stop_requested, train));

  constexpr std::pair<const char*, const char*> kMedians[] = {{"step_s", "step_time"},
                                                              {"rollout_s", "time/rollout"},
                                                              {"learn_s", "time/learn"},
                                                              {"sync_s", "time/sync"},
                                                              {"swap_s", "swap"},
                                                              {"tokens_per_s", "tokens_per_second"},
                                                              {"logprob_gap", "logprob_gap"}};
  for (const auto& [name, measure] : kMedians) {
    std::vector<double>& values = timed[measure];
    if (values.empty()) continue;
    std::ranges::sort(values);
    result[name] = (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
  }
  result["peak_gpu_gib"] = static_cast<double>(peak_bytes) / (1 << 30);
  return absl::OkStatus();
}

absl::Status Bench(BenchFlags& flags) {
  flags.cluster.log_json = LogJsonRequested();
  if (flags.profile && flags.steps == 0) return InputError("--profile needs --steps of 1 or more");
  ASSIGN_OR_RETURN(const TemporaryFolder scratch, TemporaryFolder::Create());
  if (flags.profile) {
    flags.cluster.process.profile_folder = scratch.path() / "profile";
    RETURN_IF_ERROR(CreateFolders(flags.cluster.process.profile_folder));
  }
  const fs::path folder = flags.keep.empty() ? scratch.path() : flags.keep;
  if (IsFile(folder / "job.yaml")) return InputError(folder.string(), " already holds a job");
  // Generation that runs ahead drains in the last steps, so those are not timed.
  constexpr int kUsualStaleness = 2;
  const int steps = flags.warmup + flags.steps;
  ASSIGN_OR_RETURN(v1::JobSpec spec,
                   WriteWorkload(flags.workload, steps + kUsualStaleness, folder));
  RETURN_IF_ERROR(CompleteJob(spec, fs::absolute(folder)));
  RETURN_IF_ERROR(WriteNewFile(folder / "job.yaml", JobToYaml(spec)));
  ASSIGN_OR_RETURN(spec, LoadJob(folder / "job.yaml", flags.overrides));
  spec.set_max_steps(steps + spec.max_staleness());
  spec.set_output_dir(scratch.path() / "run");

  Json result = Json::object();
  StepProfile profile;
  if (flags.steps > 0) RETURN_IF_ERROR(AddTimes(spec, flags, result, profile));
  RETURN_IF_ERROR(AddFloor(spec, flags, result));
  if (flags.json) {
    for (const auto& [name, calls, seconds] : profile.entries)
      result["profile"].push_back({{"name", name}, {"calls", calls}, {"seconds", seconds}});
    PrintLine(DumpJson(result));
    return absl::OkStatus();
  }
  for (const auto& [name, value] : result.items()) {
    PrintLine(absl::StrFormat("%-16s %.4g", name, value.get<double>()));
  }
  if (flags.profile) PrintLine("\n" + ProfileTable(profile.entries, profile.seconds));
  return absl::OkStatus();
}

}  // namespace

void DefineBench(Command& command) {
  auto& flags = command.Keep<BenchFlags>();
  command.Add("WORKLOAD", &flags.workload, "What to time", {.choices = WorkloadNames()});
  command.Add("--steps", &flags.steps, "How many steps to take the median of. 0 runs none",
              {.range = {0, 1000}});
  command.Add("--warmup", &flags.warmup, "How many steps to run before those",
              {.range = {0, 1000}});
  command.Add("--keep", &flags.keep, "Write the model's config, the rows and the job here");
  command.Add("--tflops", &flags.tflops,
              "The GPU's bfloat16 matrix rate, to work out the floor. A CPU's is measured");
  command.Add("--tb-per-s", &flags.tb_per_s,
              "The GPU's copy rate, read plus written, for the same");
  command.Add("--profile", &flags.profile,
              "Say where the median step's time goes, by kernel or by op");
  AddSetFlag(command, flags.overrides);
  command.Add("--json", &flags.json, "Print one JSON object");
  AddLocalClusterFlags(command, flags.cluster.process, flags.cluster.layout);
  command.Run([&flags] { return Bench(flags); });
}

}  // namespace cohort
