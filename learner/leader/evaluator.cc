#include "learner/leader/evaluator.h"

#include <algorithm>

#include "learner/batch/reward_failures.h"
#include "learner/batch/schedule.h"
#include "learner/leader/learners.h"
#include "learner/leader/resolve.h"
#include "learner/output/run_logs.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"

namespace cohort {

namespace {

constexpr size_t kWorstShown = 5;

// For rewards that follow a schedule. The training rows need not be on a machine that only
// evaluates.
int PlannedSteps(const ResolvedJob& job, const PathPolicy& policy) {
  if (job.spec.max_steps() > 0) return job.spec.max_steps();
  if (std::ranges::all_of(job.spec.rewards(), &v1::RewardSpec::has_builtin)) return 1;
  const auto rows =
      PromptSource::Open(job.spec, PromptSource::Split::kTrain, job.model_folder, policy);
  return rows.ok() ? TotalSteps(job.spec, (*rows)->size()) : 1;
}

}  // namespace

absl::Status Evaluator::Measure(bool gpu, v1::RowSizes& sizes) {
  loader_.Seek(0, source_.size());
  return loader_.Measure(gpu, sizes);
}

absl::Status Evaluator::Sample(Samplers& samplers, int step,
                               const std::function<void(const Rollout&)>& take,
                               const std::function<void(v1::Group)>& other) {
  v1::Sampling sampling;
  sampling.set_samples(spec_.eval().num_generations());
  sampling.set_max_tokens(spec_.eval().max_completion_length());
  sampling.set_temperature(spec_.eval().temperature());
  sampling.set_top_p(spec_.eval().top_p());
  sampling.set_top_k(spec_.eval().top_k());

  loader_.Seek(0, source_.size());
  std::map<uint64_t, Rollout> out;
  for (bool more = true; more || !out.empty();) {
    Assignments next;
    // Enough to keep the workers busy while the oldest group is still out.
    const int limit = std::max(2 * samplers.capacity(), 1);
    while (more && std::ssize(out) < limit) {
      ASSIGN_OR_RETURN(std::optional<PromptLoader::Item> item, loader_.Next());
      more = item.has_value();
      if (!more) break;
      const uint64_t key = RandomKey(spec_.seed(), Stream::kEvaluation, item->position);
      next.push_back(samplers.NewAssignment(std::move(item->prompt), sampling, key, step));
      out[next.back()->id()].assignment = next.back();
    }
    samplers.Submit(next);
    ASSIGN_OR_RETURN(std::vector<v1::Group> groups, samplers.Collect());
    for (v1::Group& group : groups) {
      if (const auto own = out.find(group.id()); own != out.end()) {
        own->second.rewards = TotalRewards(spec_, group);
        own->second.group = std::move(group);
      } else {
        other(std::move(group));
      }
    }
    for (; !out.empty() && out.begin()->second.arrived(); out.erase(out.begin())) {
      take(out.begin()->second);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Evaluation> Evaluator::Run(Samplers& samplers, int step,
                                          const std::function<void(v1::Group)>& other) {
  for (int round = 1;; ++round) {
    Evaluation result;
    RolloutStats stats(spec_, step);
    RewardFailures failures(spec_);
    std::multimap<double, v1::Example> worst;
    const auto take = [&](const Rollout& rollout) {
      stats.Add(rollout.group);
      failures.Add(rollout.group);
      if (!spec_.log_completions()) return;
      result.completions += HeldOutLines(spec_, step, rollout.assignment->prompt(), rollout.group);
      const Moments rewards = MomentsOf({&rollout.rewards, 1});
      if (rewards.count() > 0) worst.emplace(rewards.mean(), ToExample(step, rollout, {}));
      if (worst.size() > kWorstShown) worst.erase(--worst.end());
    };
    RETURN_IF_ERROR(Sample(samplers, step, take, other));
    if (!failures.Check().ok()) {
      if (round == kRewardRounds) return failures.Check();
      continue;
    }
    for (const std::string& warning :
         failures.Warnings(absl::StrCat("the evaluation at step ", step))) {
      reporter_.Warn(warning);
    }
    result.metrics = stats.ForEvaluation();
    for (auto& [reward, example] : worst) *result.worst.add_examples() = std::move(example);
    return result;
  }
}

absl::StatusOr<Evaluation> EvaluateJob(Cluster& cluster, const v1::JobSpec& spec, int step,
                                       const JobControl& control) {
  const Reporter reporter(control);
  const bool gpu = cluster.ranks().on_gpu();
  ASSIGN_OR_RETURN(const ResolvedJob job, ResolveJob(spec, nullptr, gpu, control.stop_requested));
  ASSIGN_OR_RETURN(const auto source, PromptSource::Open(job.spec, PromptSource::Split::kEval,
                                                         job.model_folder, control.paths));
  ASSIGN_OR_RETURN(const RunningRewards rewards,
                   cluster.options().start_rewards(job.spec, control.stop_requested));
  Evaluator evaluator(*source, job.spec, rewards, reporter);
  v1::RowSizes rows;
  RETURN_IF_ERROR(evaluator.Measure(gpu, rows));
  reporter.Phase("loading " + job.spec.model());
  Learners learners(cluster, reporter);
  Samplers samplers(cluster, reporter);
  samplers.Begin(*rewards.workers_job, rows, std::max(PlannedSteps(job, control.paths), step),
                 job.config.vocab_size);
  v1::StartLearning start;
  *start.mutable_spec() = job.spec;
  *start.mutable_rows() = rows;
  RETURN_IF_ERROR(learners.Load(start, /*version=*/0));
  RETURN_IF_ERROR(samplers.AwaitWorkers(learners.model_fingerprint(), learners.adapter()));
  cluster.SetPhase("evaluating");
  return evaluator.Run(samplers, step, {});
}

}  // namespace cohort
