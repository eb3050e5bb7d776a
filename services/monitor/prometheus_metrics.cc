#include "services/monitor/prometheus_metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "job/usage.h"
#include "runtime/base/strings.h"
#include "runtime/base/version.h"
#include "services/checks/rules.h"
#include "services/monitor/measure.h"

namespace cohort {
namespace {

using prometheus::Registry;
using Labels = std::map<std::string, std::string>;

// A measure of metrics.jsonl that becomes a gauge.
struct Gauge {
  const char* measure;
  const char* name;
  const char* help;
};

constexpr Gauge kStepGauges[] = {
    {"reward", "reward_mean", "Mean reward of the last step."},
    {"reward_std", "reward_stddev", "Standard deviation of the last step's rewards."},
    {"frac_reward_zero_std", "flat_groups_ratio", "Share of groups whose rewards are all equal."},
    {"frac_unscored", "unscored_ratio", "Share of completions that got no reward."},
    {"loss", "loss", "Loss of the last step."},
    {"grad_norm", "grad_norm", "Gradient norm before clipping."},
    {"learning_rate", "learning_rate", "Learning rate of the last step."},
    {"epoch", "epoch", "Passes over the dataset so far."},
    {"kl", "kl_divergence", "Mean KL divergence from the reference policy, where beta is above 0."},
    {"teacher_kl", "teacher_kl_divergence",
     "Mean KL divergence from the teacher, if there is one."},
    {"entropy", "entropy", "Mean entropy of a token, in nats."},
    {"logprob_gap", "logprob_gap", "Mean absolute log-prob difference of learner and sampler."},
    {"clip_ratio/region_mean", "clipped_tokens_ratio", "Share of tokens whose ratio was clipped."},
    {"completions/mean_length", "completion_mean_tokens", "Mean completion length."},
    {"completions/max_length", "completion_max_tokens", "Length of the longest completion."},
    {"completions/clipped_ratio", "truncated_ratio", "Share of completions that were cut off."},
    {"staleness/mean", "staleness_mean_versions", "Mean policy versions that samples lag by."},
    {"staleness/max", "staleness_max_versions", "Most policy versions that a sample lags by."},
    {"episodes/turns", "episode_mean_turns", "Mean turns of an episode."},
    {"tools/call_frequency", "episode_mean_tool_calls", "Mean tool calls of an episode."},
    {"tools/failure_frequency", "tool_failure_ratio", "Share of tool calls that failed."},
    {"tools/seconds", "episode_tool_seconds",
     "Mean time that an episode waited for its tools or its agent."},
    {"tokens_per_second", "tokens_per_second", "Completion tokens a second in the last step."},
    {"step_time", "last_step_duration_seconds", "Duration of the last step."},
};

constexpr Gauge kRewardGauges[] = {
    {"mean", "reward_function_mean", "Mean of one reward function in the last step."},
    {"std", "reward_function_stddev", "Standard deviation of one reward function."},
    {"seconds", "reward_function_latency_seconds", "Time that one reward function took to score."},
};

constexpr const char* kPhases[] = {"starting", "idle",    "loading",    "generating",
                                   "learning", "syncing", "evaluating", "saving"};

double Now() { return absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()); }

// A gauge with no value is left out.
void Set(Registry& registry, const char* name, const char* help, std::optional<double> value,
         const Labels& labels = {}) {
  if (!value) return;
  prometheus::BuildGauge()
      .Name(absl::StrCat("cohort_", name))
      .Help(help)
      .Register(registry)
      .Add(labels)
      .Set(*value);
}

void Count(Registry& registry, const char* name, const char* help, double amount,
           const Labels& labels = {}) {
  prometheus::BuildCounter()
      .Name(absl::StrCat("cohort_", name, "_total"))
      .Help(help)
      .Register(registry)
      .Add(labels)
      .Increment(amount > 0 ? amount : 0);
}

void CountJobs(Registry& totals, const std::string& outcome, int jobs) {
  Count(totals, "jobs_ended", "Runs of jobs that ended, by outcome.", jobs, {{"outcome", outcome}});
}

void CountCheckpoints(Registry& totals, int count) {
  Count(totals, "checkpoints", "Checkpoints saved.", count);
}

void CountWarnings(Registry& totals, int count) {
  Count(totals, "warnings", "Warnings that jobs gave.", count);
}

void AddMemory(Registry& gauges, const std::string& process, const v1::MemoryUse& memory) {
  const Labels labels = {{"process", process}};
  if (memory.host_bytes() > 0) {
    Set(gauges, "host_memory_bytes", "Resident memory of a process.", memory.host_bytes(), labels);
  }
  if (memory.gpu_peak_bytes() == 0) return;
  Set(gauges, "gpu_memory_bytes", "GPU memory of a process.", memory.gpu_bytes(), labels);
  Set(gauges, "gpu_memory_peak_bytes", "Most GPU memory that a process has held.",
      memory.gpu_peak_bytes(), labels);
}

void AddRank(Registry& gauges, const v1::RankStatus& rank) {
  const Labels labels = {{"rank", absl::StrCat(rank.rank())}};
  AddMemory(gauges, absl::StrCat("rank ", rank.rank()), rank.memory());
  Set(gauges, "rank_tokens", "Tokens that a rank trained on in the last step.", rank.tokens(),
      labels);
  Set(gauges, "rank_compute_seconds", "Time that a rank computed in the last step.",
      rank.compute_seconds(), labels);
  Set(gauges, "rank_wait_seconds", "Time that a rank waited for the slowest in the last step.",
      rank.wait_seconds(), labels);
}

void AddWorker(Registry& gauges, const v1::WorkerStatus& worker) {
  const std::string name = ToValidUtf8(worker.name());
  const Labels labels = {{"worker", name}};
  AddMemory(gauges, name, worker.memory());
  Set(gauges, "worker_policy_version", "Version of a worker's adapter, or -1 before its first.",
      worker.policy_version(), labels);
  Set(gauges, "worker_groups", "Groups that a worker has.", worker.groups(), labels);
  Set(gauges, "worker_decoding_sequences", "Completions that a worker is decoding.",
      worker.decoding(), labels);
  Set(gauges, "worker_cache_use_ratio", "Share of a worker's KV cache in use.", worker.cache_use(),
      labels);
  Set(gauges, "worker_swap_seconds", "Time that a worker last paused for a new adapter.",
      worker.swap_seconds(), labels);
  Count(gauges, "worker_generated_tokens", "Tokens that a worker has generated.",
        worker.generated_tokens(), labels);
  Count(gauges, "worker_preemptions", "Sequences that a worker set aside for want of cache.",
        worker.preemptions(), labels);
}

void AddGpu(Registry& gauges, const v1::GpuReading& gpu) {
  const Labels labels = {{"gpu", gpu.uuid().empty() ? gpu.bus_id() : gpu.uuid()}};
  if (gpu.has_utilization()) {
    Set(gauges, "gpu_utilization_ratio", "Share of time that a GPU ran kernels.", gpu.utilization(),
        labels);
  }
  if (gpu.has_clock_events()) {
    Set(gauges, "gpu_throttled", "1 if heat or a lowered power limit slows a GPU.",
        JudgeThrottling(gpu).verdict >= Verdict::kWarn, labels);
  }
  if (gpu.link().generation() == 0) return;
  Set(gauges, "gpu_link_generation", "PCIe generation of a GPU's link now.",
      gpu.link().generation(), labels);
  Set(gauges, "gpu_link_lanes", "PCIe width of a GPU's link now.", gpu.link().width(), labels);
  // An idle link says nothing either way.
  if (const Verdict verdict = JudgeLink(gpu).verdict; verdict != Verdict::kSkipped) {
    Set(gauges, "gpu_link_degraded", "1 if a GPU's PCIe link is slower than it should be.",
        verdict != Verdict::kOk, labels);
  }
}

void AddProcess(Registry& gauges, const Snapshot& now) {
  Set(gauges, "build_info", "Always 1.", 1,
      {{"version", std::string(Version())}, {"role", now.role}});
  for (const char* state : {"loading", "ready", "stuck"}) {
    Set(gauges, "health", "1 for the state that the process is in.", now.health == state,
        {{"state", state}});
  }
  for (const char* phase : kPhases) {
    Set(gauges, "phase", "1 for what the process is doing.", now.cluster.phase() == phase,
        {{"phase", phase}});
  }
  Set(gauges, "progress_age_seconds", "Time since the process last made progress; 0 when idle.",
      now.cluster.seconds_since_progress());
}

void CountUsage(Registry& gauges, const std::string& of, const v1::Usage& usage,
                const Labels& labels) {
  const auto count = [&](const char* name, const char* help, double amount) {
    Count(gauges, (of + name).c_str(), help, amount, labels);
  };
  count("_generated_tokens", "Tokens sampled.", usage.generated_tokens());
  count("_trained_tokens", "Tokens that the learners computed.", usage.trained_tokens());
  count("_gpu_seconds", "Time on devices, summed over them.", usage.gpu_seconds());
}

void AddUsers(Registry& gauges, const v1::GetUsageResponse& usage) {
  constexpr size_t kMostUsers = 100;
  std::map<std::string, v1::Usage> users(usage.users().begin(), usage.users().end());
  v1::Usage rest;
  size_t count = 0;
  for (const auto& [name, used] : users) {
    ++count > kMostUsers ? AddUsage(used, rest)
                         : CountUsage(gauges, "user", used, {{"user", name}});
  }
  if (count > kMostUsers) CountUsage(gauges, "user", rest, {{"user", "(others)"}});
}

void AddQueues(Registry& gauges, const Snapshot& now) {
  const v1::ClusterStatus& cluster = now.cluster;
  for (const auto& [queue, depth] : {std::pair{"waiting", cluster.groups_waiting()},
                                     {"generating", cluster.groups_generating()},
                                     {"ready", cluster.groups_ready()}}) {
    Set(gauges, "groups", "Groups waiting for a worker, generating, or ready for the learner.",
        depth, {{"queue", queue}});
  }
  Set(gauges, "jobs_queued", "Jobs that wait for their turn.",
      std::ranges::count(now.jobs, v1::Job::QUEUED, &v1::Job::state));
  Set(gauges, "jobs_without_workers", "Running jobs that wait for a rollout worker.",
      cluster.jobs_without_workers());
  // No counter would show a job that fails as the learner starts, before the first scrape.
  if (now.last_failure > 0) {
    Set(gauges, "last_job_failure_timestamp_seconds", "When the latest of the failed jobs ended.",
        now.last_failure);
  }
  Set(gauges, "policy_version", "Version of the learner's adapter.", cluster.policy_version());
  Set(gauges, "ranks", "Learner ranks.", cluster.ranks_size());
  Set(gauges, "workers", "Connected rollout workers.", cluster.workers_size());
}

}  // namespace

PrometheusMetrics::PrometheusMetrics() : totals_(std::make_unique<Registry>()) {
  // Counters start at 0, so that rate() sees their first increase.
  CountStep({});
  CountCheckpoints(*totals_, 0);
  CountWarnings(*totals_, 0);
  for (const char* outcome : {"succeeded", "failed", "stopped"}) CountJobs(*totals_, outcome, 0);
}

PrometheusMetrics::~PrometheusMetrics() = default;

int PrometheusMetrics::BeginJob(const v1::Job& job) {
  const auto slot = std::ranges::find(slots_, false, &Job::running) - slots_.begin();
  if (slot == std::ssize(slots_)) slots_.emplace_back();
  const auto& pass_at_k = job.spec().eval().pass_at_k();
  slots_[slot] = {.id = job.id(),
                  .user = job.user(),
                  .pass_at_k = {pass_at_k.begin(), pass_at_k.end()},
                  .start_time = Now()};
  for (const v1::RewardSpec& reward : job.spec().rewards())
    slots_[slot].reward_errors[reward.name()] = 0;
  return static_cast<int>(slot);
}

void PrometheusMetrics::CountStep(const v1::Measures& step) {
  const auto value = [&](const char* name) { return FindMeasure(step, name).value_or(0); };
  Count(*totals_, "steps", "Steps trained.", step.step() > 0);
  Count(*totals_, "completion_tokens", "Completion tokens of the steps trained.",
        value("completion_tokens"));
  Count(*totals_, "replaced_groups", "Flat groups that dynamic sampling replaced.",
        value("replaced_groups"));
  // The parts add up to the step, so the all-reduce comes out of the learning that includes it.
  const double parts = value("time/rollout") + value("time/learn") + value("time/sync");
  for (const auto& [phase, seconds] : {std::pair{"rollout", value("time/rollout")},
                                       {"learn", value("time/learn") - value("time/all_reduce")},
                                       {"all_reduce", value("time/all_reduce")},
                                       {"sync", value("time/sync")},
                                       {"other", value("step_time") - parts}}) {
    Count(*totals_, "phase_seconds", "The learner's time by phase; rollout is its wait for groups.",
          seconds, {{"phase", phase}});
  }
  prometheus::Histogram& durations =
      prometheus::BuildHistogram()
          .Name("cohort_step_duration_seconds")
          .Help("Durations of steps.")
          .Register(*totals_)
          .Add({}, prometheus::Histogram::BucketBoundaries{0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128,
                                                           256, 512, 1024});
  if (step.step() > 0) durations.Observe(value("step_time"));
}

void PrometheusMetrics::Record(int slot, const v1::JobEvent& event) {
  Job& job = slots_[slot];
  if (event.has_step()) {
    job.step = event.step();
    job.step_time = Now();
    CountStep(job.step);
    for (auto& [name, errors] : job.reward_errors) {
      errors += FindMeasure(job.step, "rewards/" + name + "/errors").value_or(0);
    }
  } else if (event.has_evaluation()) {
    job.evaluation = event.evaluation();
  } else if (event.has_resumed_from()) {
    job.step.Clear();
    job.step.set_step(event.resumed_from());
  } else if (event.has_checkpoint()) {
    job.checkpoint_time = Now();
    CountCheckpoints(*totals_, 1);
  } else if (event.has_warning()) {
    CountWarnings(*totals_, 1);
  }
}

void PrometheusMetrics::EndJob(int slot, const std::string& outcome) {
  slots_[slot].running = false;
  CountJobs(*totals_, outcome, 1);
}

void PrometheusMetrics::AddJobGauges(int slot, const Snapshot& now, Registry& gauges) const {
  const Job& job = slots_[slot];
  // The first slot has no label, so that a service which runs one job at a time has none at all.
  const auto in_slot = [&](Labels labels) {
    if (slot > 0) labels["slot"] = absl::StrCat(slot);
    return labels;
  };
  const auto set = [&](const char* name, const char* help, std::optional<double> value,
                       const Labels& labels = {}) {
    Set(gauges, name, help, value, in_slot(labels));
  };
  const auto count = [&](const char* name, const char* help, double amount,
                         const Labels& labels = {}) {
    Count(gauges, name, help, amount, in_slot(labels));
  };
  if (const auto queued = std::ranges::find(now.jobs, job.id, &v1::Job::id);
      queued != now.jobs.end()) {
    set("job_info", "Always 1. It names the user whose job has the slot.", 1, {{"user", job.user}});
    CountUsage(gauges, "job", queued->usage(), in_slot({}));
  }
  set("job_running", "1 while a job runs.", job.running);
  const auto if_set = [](double x) { return x > 0 ? std::optional(x) : std::nullopt; };
  set("job_start_timestamp_seconds", "When the job started or resumed.", job.start_time);
  set("last_step_timestamp_seconds", "When the last step ended.", if_set(job.step_time));
  set("last_checkpoint_timestamp_seconds", "When the last checkpoint was saved.",
      if_set(job.checkpoint_time));
  set("job_step", "The job's last step.", job.step.step());
  set("job_planned_steps", "The job's length in steps.", if_set(job.step.total_steps()));
  count("skipped_steps", "The job's steps that had a non-finite gradient.",
        FindMeasure(job.step, "skipped_steps").value_or(0));
  for (const Gauge& gauge : kStepGauges) {
    set(gauge.name, gauge.help, FindMeasure(job.step, gauge.measure));
  }
  for (const std::string reason : {"answer", "turn_limit", "length_limit", "failure"}) {
    set("episode_end_ratio", "Share of the last step's episodes that ended for a reason.",
        FindMeasure(job.step, "episodes/ended/" + reason), {{"reason", reason}});
  }
  for (const auto& [name, errors] : job.reward_errors) {
    const Labels labels = {{"reward", name}};
    for (const Gauge& gauge : kRewardGauges) {
      set(gauge.name, gauge.help, FindMeasure(job.step, "rewards/" + name + "/" + gauge.measure),
          labels);
    }
    count("reward_function_errors", "Scores that one reward function failed to give.", errors,
          labels);
    set("eval_reward_function_mean", "Mean of one reward function in the last evaluation.",
        FindMeasure(job.evaluation, "rewards/" + name + "/mean"), labels);
  }
  set("eval_reward_mean", "Mean reward of the last evaluation.",
      FindMeasure(job.evaluation, "reward"));
  set("eval_loss", "Loss of the last evaluation, under sft or with a teacher.",
      FindMeasure(job.evaluation, "loss"));
  for (const int k : job.pass_at_k) {
    set("eval_pass_ratio", "pass@k of the last evaluation.",
        FindMeasure(job.evaluation, absl::StrCat("pass@", k)), {{"k", absl::StrCat(k)}});
  }
}

std::string PrometheusMetrics::Render(const Snapshot& now) const {
  Registry gauges;
  AddProcess(gauges, now);
  for (const v1::RankStatus& rank : now.cluster.ranks()) AddRank(gauges, rank);
  for (const v1::WorkerStatus& worker : now.cluster.workers()) AddWorker(gauges, worker);
  for (const v1::GpuReading& gpu : now.gpus) AddGpu(gauges, gpu);
  const prometheus::TextSerializer serializer;
  if (now.role != "leader") return serializer.Serialize(gauges.Collect());
  AddQueues(gauges, now);
  AddUsers(gauges, now.usage);
  if (slots_.empty()) Set(gauges, "job_running", "1 while a job runs.", 0);
  for (int slot = 0; slot < std::ssize(slots_); ++slot) AddJobGauges(slot, now, gauges);
  return serializer.Serialize(gauges.Collect()) + serializer.Serialize(totals_->Collect());
}

}  // namespace cohort
