// What one leader sustains: a real `cohort learner` with simulated workers. The model is tiny and
// the groups are flat, so the learner's own compute is not the limit. The workers stand for other
// machines, so they have a process of their own, and half of the CPUs.

#include <fcntl.h>
#include <sched.h>

#include <algorithm>
#include <future>
#include <vector>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "bench/leader/simulated_worker.h"
#include "cli/bench/workloads.h"
#include "cli/command.h"
#include "cli/job_client.h"
#include "runtime/base/files.h"
#include "runtime/base/hash.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "runtime/base/subprocess.h"
#include "services/jobs/job_state.h"

namespace cohort {
namespace {

using Stub = JobClient::Stub;

// The first steps also open the workers' links.
constexpr int kWarmupSteps = 2;
constexpr absl::Duration kStatusInterval = absl::Milliseconds(20);

struct Flags {
  int workers = 256;
  int steps = 40;
  int tokens = 1024;
  double rate = 4000;
  std::string learner, job;  // For the workers' process.
};

// Confines this thread, and the threads and processes that it starts, to one half of `cpus`.
void UseHalf(cpu_set_t cpus, bool second) {
  const int count = CPU_COUNT(&cpus);
  for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE && count > 1; ++cpu) {
    if (CPU_ISSET(cpu, &cpus) && (seen++ < count / 2) == second) CPU_CLR(cpu, &cpus);
  }
  ::sched_setaffinity(0, sizeof(cpus), &cpus);
}

// Each step has one group of 8 completions for each worker.
absl::StatusOr<v1::JobSpec> WriteJob(const Flags& flags, const fs::path& folder) {
  ASSIGN_OR_RETURN(v1::JobSpec job, WriteWorkload("small", flags.workers, folder));
  const fs::path config_file = folder / "model/config.json";
  ASSIGN_OR_RETURN(Json config, ReadJsonFile(config_file));
  config.update({{"hidden_size", 64},
                 {"intermediate_size", 96},
                 {"num_hidden_layers", 2},
                 {"num_attention_heads", 1},
                 {"num_key_value_heads", 1}});
  RETURN_IF_ERROR(WriteFileAtomically(config_file, DumpJson(config)));
  job.mutable_benchmark()->clear_completion_lengths();
  job.set_dtype("float32");
  job.set_max_steps(kWarmupSteps + flags.steps);
  job.set_prompts_per_step(flags.workers);
  job.set_max_completion_length(flags.tokens);
  job.set_max_staleness(1);
  return job;
}

absl::StatusOr<std::string> AwaitAddress(Subprocess& learner, const fs::path& log) {
  constexpr absl::string_view kGreeting = "listening on ";
  const absl::Time deadline = absl::Now() + absl::Minutes(2);
  while (true) {
    const bool over = learner.Wait(absl::Milliseconds(50)) || absl::Now() > deadline;
    ASSIGN_OR_RETURN(const std::string text, ReadFile(log));
    if (over) return Fault("the learner did not start:\n", text);
    if (!absl::StrContains(text, kGreeting)) continue;
    const size_t start = text.find(kGreeting.data()) + kGreeting.size();
    return text.substr(start, text.find('\n', start) - start);
  }
}

absl::StatusOr<JobClient> ConnectTo(const std::string& learner) {
  ASSIGN_OR_RETURN(const std::string token, ReadToken({}));
  return JobClient::Create(learner, {.token = token}, absl::Minutes(1));
}

// Asks for the job and for the list in turn until the job ends, and adds their times to `report`.
absl::Status TimeStatusCalls(const JobClient& client, v1::Job job, Json& report) {
  std::vector<double> times;
  while (!IsFinished(job.state())) {
    absl::SleepFor(kStatusInterval);
    const absl::Time began = absl::Now();
    if (times.size() % 2 == 0) {
      ASSIGN_OR_RETURN(job, client.Get(job.id()));
    } else {
      RETURN_IF_ERROR(client.Call(&Stub::ListJobs, v1::ListJobsRequest()).status());
    }
    times.push_back(absl::ToDoubleMilliseconds(absl::Now() - began));
  }
  if (job.state() != v1::Job::SUCCEEDED) return Fault("the job failed: ", job.error());
  std::ranges::sort(times);
  report["status_calls"] = times.size();
  report["status_median_ms"] = times[times.size() / 2];
  report["status_p99_ms"] = times[times.size() * 99 / 100];
  report["status_max_ms"] = times.back();
  return absl::OkStatus();
}

absl::Status AddThroughput(const JobClient& client, const std::string& id, Json& report) {
  double tokens = 0;
  double seconds = 0;
  const auto add = [&](const v1::WatchJobResponse& update) {
    const v1::Measures& step = update.event().step();
    if (step.step() <= kWarmupSteps) return;
    tokens += step.values().at("completion_tokens");
    seconds += step.values().at("step_time");
  };
  RETURN_IF_ERROR(client.Watch(id, absl::ZeroDuration(), add).status());
  report["seconds"] = seconds;
  report["completion_tokens_per_s"] = tokens / seconds;
  return absl::OkStatus();
}

absl::Status Benchmark(const Flags& flags) {
  ASSIGN_OR_RETURN(const TemporaryFolder scratch, TemporaryFolder::Create());
  const fs::path& folder = scratch.path();
  v1::SubmitJobRequest request;
  ASSIGN_OR_RETURN(*request.mutable_spec(), WriteJob(flags, folder));

  ::setenv(kTokenVariable, RandomHex(16).c_str(), /*overwrite=*/1);  // For both children too.

  cpu_set_t cpus;
  ::sched_getaffinity(0, sizeof(cpus), &cpus);
  UseHalf(cpus, /*second=*/false);
  ASSIGN_OR_RETURN(const File log, File::Open(folder / "learner.log", O_WRONLY | O_CREAT));
  const fs::path self = fs::canonical("/proc/self/exe");
  const fs::path build = self.parent_path().parent_path();
  ASSIGN_OR_RETURN(
      const auto learner,
      Subprocess::Start({.arguments = {build / "cohort", "learner", "--device=cpu", "--threads=1",
                                       "--listen=127.0.0.1:0", "--state-dir", folder / "state",
                                       "--data-root", folder, "--worker-wait=120",
                                       absl::StrCat("--min-workers=", flags.workers)},
                         .stdout_fd = log.fd(),
                         .stderr_fd = log.fd()}));
  ASSIGN_OR_RETURN(const std::string address, AwaitAddress(*learner, log.path()));
  ASSIGN_OR_RETURN(const JobClient client, ConnectTo(address));
  ASSIGN_OR_RETURN(const v1::Job job, client.Call(&Stub::SubmitJob, request));
  UseHalf(cpus, /*second=*/true);
  ASSIGN_OR_RETURN(const auto workers, Subprocess::Start({{self, "workers", address, job.id(),
                                                           absl::StrCat("--rate=", flags.rate)}}));
  UseHalf(cpus, /*second=*/false);

  Json report = {{"workers", flags.workers}};
  RETURN_IF_ERROR(TimeStatusCalls(client, job, report));
  // A worker that was dropped on the way spoils the result.
  if (workers->Wait(absl::Minutes(1)) != 0) return Fault("a simulated worker failed");
  RETURN_IF_ERROR(AddThroughput(client, job.id(), report));
  PrintLine(DumpJson(report, 2));
  return absl::OkStatus();
}

absl::Status RunWorkers(const Flags& flags) {
  ASSIGN_OR_RETURN(const JobClient client, ConnectTo(flags.learner));
  ASSIGN_OR_RETURN(const v1::Job job, client.Get(flags.job));
  ASSIGN_OR_RETURN(const ModelFacts model, LoadModelFacts(job.spec()));
  std::vector<std::future<absl::Status>> workers(job.spec().prompts_per_step());
  for (size_t i = 0; i < workers.size(); ++i) {
    workers[i] = std::async(std::launch::async, SimulateWorker, flags.learner,
                            absl::StrCat("worker ", i), model, flags.rate);
  }
  for (auto& worker : workers) RETURN_IF_ERROR(worker.get());
  return absl::OkStatus();
}

Flags& DefineShared(Command& command, absl::Status (*body)(const Flags&)) {
  auto& flags = command.Keep<Flags>();
  command.Add("--rate", &flags.rate, "Tokens a second from each worker. 0 is no limit",
              {.range = {0, 1e9}});
  command.Run([&flags, body] { return body(flags); });
  return flags;
}

void DefineRun(Command& command) {
  Flags& flags = DefineShared(command, Benchmark);
  command.Add("--workers", &flags.workers, "Simulated workers", {.range = {1, 4096}});
  command.Add("--steps", &flags.steps, "Timed steps", {.range = {1, 100'000}});
  command.Add("--tokens", &flags.tokens, "The length of each completion", {.range = {1, 8000}});
}

void DefineWorkers(Command& command) {
  Flags& flags = DefineShared(command, RunWorkers);
  command.Add("LEARNER", &flags.learner, "Its address");
  command.Add("ID", &flags.job, "The job");
}

}  // namespace
}  // namespace cohort

int main(int argc, char** argv) {
  const cohort::CommandEntry commands[] = {
      {"run", cohort::DefineRun, "Time one leader"},
      {"workers", cohort::DefineWorkers, "The simulated workers, which `run` starts"}};
  return cohort::RunCommandLine(commands, argc, argv);
}
