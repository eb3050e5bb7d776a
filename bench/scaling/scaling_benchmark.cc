// A simulation of one job on many GPUs: the real leader and planner, in real time, with ranks and
// workers that only wait. The number of prompts in a step grows with the GPUs.

#include <cstdio>

#include "bench/scaling/simulated_gpus.h"
#include "cli/bench/workloads.h"
#include "cli/command.h"
#include "cohort/v1/event.pb.h"
#include "job/file/job_file.h"
#include "learner/leader/training_run.h"
#include "learner/output/output_folder.h"
#include "runtime/base/files.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "services/node/job_plan.h"

namespace cohort {
namespace {

constexpr int kUntimedSteps = 1;

struct ScalingFlags {
  std::string workload;
  int gpus = 64;
  int steps = 3;
  double nvlink = 300, network = 40, leader = 1.25;  // In GB/s.
  std::vector<std::string> overrides;
};

absl::StatusOr<v1::JobSpec> WriteScaledJob(const ScalingFlags& flags, const fs::path& folder) {
  ASSIGN_OR_RETURN(v1::JobSpec job, WriteWorkload(flags.workload, /*steps=*/8, folder));
  job.set_prompts_per_step(job.prompts_per_step() * flags.gpus);
  job.set_max_steps(1000);
  RETURN_IF_ERROR(CompleteJob(job, folder));
  RETURN_IF_ERROR(WriteNewFile(folder / "job.yaml", JobToYaml(job)));
  return LoadJob(folder / "job.yaml", flags.overrides);
}

absl::Status Simulate(const ScalingFlags& flags) {
  ASSIGN_OR_RETURN(const TemporaryFolder scratch, TemporaryFolder::Create());
  ASSIGN_OR_RETURN(v1::JobSpec job, WriteScaledJob(flags, scratch.path()));
  const Card h100 = {int64_t{79} << 30,   672e12, 3.02e12, flags.nvlink * 1e9,
                     flags.network * 1e9, 8,      true};
  ASSIGN_OR_RETURN(const Decision decision, DecideForJob(job, h100, flags.gpus, flags.gpus == 1));
  const Split split = decision.choice.split;
  job.set_tensor_parallel_size(split.shards);
  ASSIGN_OR_RETURN(const CostModel plan, PlanJob(job, h100, Rows::kSample));

  SimulatedGpus gpus(plan, split, {flags.leader * 1e9, absl::Microseconds(100)});
  Cluster cluster(
      {.ranks = split.learners * split.shards,
       .colocated = split.colocated,
       .expected_workers =
           [&] { return split.shards * (split.colocated ? split.learners : split.workers); }},
      gpus.FirstRank());
  gpus.Connect(cluster);

  Json report = {{"gpus", flags.gpus},
                 {"placement", Describe(split)},
                 {"predicted_s", decision.choice.time.step}};
  const auto finish = [&](const absl::Status& status) {
    PrintLine(status.ok() ? DumpJson(report) : std::string(status.message()));
    std::fflush(nullptr);
    std::error_code ignored;
    fs::remove_all(scratch.path(), ignored);
    std::_Exit(ExitCode(status));  // There are no tensors to save.
  };
  const auto record = [&](const v1::JobEvent& event) {
    if (event.step().step() <= kUntimedSteps) return;
    for (const char* name :
         {"step_time", "time/rollout", "time/learn", "time/all_reduce", "time/sync"})
      report[name] = report.value(name, 0.0) + event.step().values().at(name) / flags.steps;
    if (event.step().step() == kUntimedSteps + flags.steps) finish(absl::OkStatus());
  };
  ASSIGN_OR_RETURN(const auto output, OutputFolder::Open(job, [](const std::string&) {}));
  finish(TrainJob(cluster, job, *output, {.report = record}));
  return absl::OkStatus();
}

void DefineSimulation(Command& command) {
  auto& flags = command.Keep<ScalingFlags>();
  command.Add("WORKLOAD", &flags.workload, "What each GPU adds to a step",
              {.choices = WorkloadNames()});
  command.Add("--gpus", &flags.gpus, "H100s, eight to a node", {.range = {1, 2048}});
  command.Add("--steps", &flags.steps, "Timed steps", {.range = {1, 100}});
  command.Add("--nvlink", &flags.nvlink, "An all-reduce's GB/s within a node",
              {.range = {0.1, 1e4}});
  command.Add("--network", &flags.network, "The same between nodes", {.range = {0.1, 1e4}});
  command.Add("--leader", &flags.leader, "The GB/s of the leader's link", {.range = {0.01, 1e4}});
  command.Add("--set", &flags.overrides, "Change a setting of the job",
              {.value_name = "KEY=VALUE"});
  command.Run([&flags] { return Simulate(flags); });
}

}  // namespace
}  // namespace cohort

int main(int argc, char** argv) {
  const cohort::CommandEntry commands[] = {{"run", cohort::DefineSimulation, "Simulate one size"}};
  return cohort::RunCommandLine(commands, argc, argv);
}
