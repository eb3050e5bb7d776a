#include "learner/leader/evaluator.h"

#include <algorithm>

#include "job/methods.h"
#include "learner/batch/reward_failures.h"
#include "learner/batch/schedule.h"
#include "learner/leader/resolve.h"
#include "learner/leader/teacher.h"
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

absl::Status Evaluator::Sample(Samplers& samplers, int step, const Take& take,
                               const std::function<void(v1::Group)>& other) {
  v1::Sampling sampling;
  sampling.set_samples(spec_.eval().num_generations());
  sampling.set_max_tokens(spec_.eval().max_completion_length());
  sampling.set_temperature(spec_.eval().temperature());
  sampling.set_top_p(spec_.eval().top_p());
  sampling.set_top_k(spec_.eval().top_k());
  sampling.set_held_out(true);

  loader_.Seek(0, source_.size());
  std::map<uint64_t, Rollout> out;
  for (bool more = true; more || !out.empty();) {
    Assignments next;
    // Enough to keep the workers busy while the oldest group is still out.
    const int limit = std::max(2 * samplers.capacity(), 1);
    const bool waits = spec_.has_teacher() && !out.empty();
    while (more && !waits && std::ssize(out) < limit) {
      ASSIGN_OR_RETURN(std::optional<PromptLoader::Item> item, loader_.Next());
      more = item.has_value();
      if (!more) break;
      const uint64_t key = RandomKey(spec_.seed(), Stream::kEvaluation, item->position);
      item->prompt.clear_sequences();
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
    const auto arrived = [](const auto& entry) { return entry.second.arrived(); };
    if (spec_.has_teacher() && !std::ranges::all_of(out, arrived)) continue;
    std::vector<Rollout> oldest;
    for (; !out.empty() && arrived(*out.begin()); out.erase(out.begin()))
      oldest.push_back(std::move(out.begin()->second));
    if (!oldest.empty()) RETURN_IF_ERROR(take(oldest));
  }
  return absl::OkStatus();
}

absl::StatusOr<Evaluation> Evaluator::ScoreSamples(Samplers& samplers, Learners& learners, int step,
                                                   const std::function<void(v1::Group)>& other) {
  for (int round = 1;; ++round) {
    Evaluation result;
    RolloutStats stats(spec_, step);
    RewardFailures failures(spec_);
    std::multimap<double, v1::Example> worst;
    v1::LossSums sums;
    const auto add = [&](const Rollout& rollout) {
      stats.Add(rollout.group);
      failures.Add(rollout.group);
      if (!spec_.log_completions()) return;
      result.completions += HeldOutLines(spec_, step, rollout.assignment->prompt(), rollout.group);
      const Moments rewards = MomentsOf({&rollout.rewards, 1});
      if (rewards.count() > 0) worst.emplace(rewards.mean(), ToExample(step, rollout, {}));
      if (worst.size() > kWorstShown) worst.erase(--worst.end());
    };
    const auto take = [&](std::span<const Rollout> rollouts) {
      std::ranges::for_each(rollouts, add);
      return spec_.has_teacher() ? learners.Score(spec_, rollouts, sums) : absl::OkStatus();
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
    if (spec_.has_teacher()) result.metrics["loss"] = sums.loss() / sums.tokens();
    for (auto& [reward, example] : worst) *result.worst.add_examples() = std::move(example);
    return result;
  }
}

absl::Status Evaluator::ScoreAnswers(Learners& learners, Metrics& metrics) {
  const int batch_rows = std::max(spec_.prompts_per_step(), 8 * learners.size());
  v1::LossSums sums;
  double rows = 0;
  loader_.Seek(0, source_.size());
  for (bool more = true; more;) {
    std::vector<Rollout> batch;
    while (more && std::ssize(batch) < batch_rows) {
      ASSIGN_OR_RETURN(std::optional<PromptLoader::Item> item, loader_.Next());
      more = item.has_value();
      if (more) batch.push_back(Rollout::Unsampled(item->position, std::move(item->prompt)));
    }
    if (!batch.empty()) RETURN_IF_ERROR(learners.Score(spec_, batch, sums));
    rows += static_cast<double>(batch.size());
  }
  metrics.insert(
      {{"loss", sums.loss() / sums.tokens()}, {"rows", rows}, {"target_tokens", sums.tokens()}});
  return absl::OkStatus();
}

absl::StatusOr<Evaluation> Evaluator::Run(Samplers& samplers, Learners& learners, int step,
                                          const std::function<void(v1::Group)>& other) {
  if (MethodOf(spec_).samples) return ScoreSamples(samplers, learners, step, other);
  Evaluation result;
  if (Generates(spec_)) {
    // Training has not kept the workers up to date.
    RETURN_IF_ERROR(samplers.AwaitWorkers(learners.model_fingerprint(), learners.adapter()));
    ASSIGN_OR_RETURN(result, ScoreSamples(samplers, learners, step, other));
  }
  RETURN_IF_ERROR(ScoreAnswers(learners, result.metrics));
  return result;
}

absl::StatusOr<Evaluation> EvaluateJob(Cluster& whole, const v1::JobSpec& spec, int step,
                                       const JobControl& control) {
  ClusterJob cluster(whole, control);
  const Reporter reporter(control);
  const bool gpu = cluster.ranks().on_gpu();
  ASSIGN_OR_RETURN(ResolvedJob job, ResolveJob(spec, nullptr, gpu, control.stop_requested));
  ASSIGN_OR_RETURN(const auto rewards, cluster.StartRewards(job.spec));
  job.AdoptTools(rewards->spec());
  const std::time_t now = std::time(nullptr);
  ASSIGN_OR_RETURN(const auto source, PromptSource::Open(job.spec, PromptSource::Split::kEval,
                                                         job.model_folder, control.paths, now));
  Evaluator evaluator(*source, job.spec, *rewards, reporter);
  v1::StartLearning start = job.StartCommand();
  RETURN_IF_ERROR(evaluator.Measure(gpu, *start.mutable_rows()));
  RETURN_IF_ERROR(CheckTeacherReads(job, start.rows()));
  reporter.Phase("loading " + job.spec.model());
  Learners learners(cluster, reporter);
  Samplers samplers(cluster, reporter);
  if (Generates(job.spec)) {
    samplers.Begin(rewards->spec(), start, std::max(PlannedSteps(job, control.paths), step),
                   job.config.vocab_size, now);
  }
  RETURN_IF_ERROR(learners.Load(start, /*version=*/0));
  RETURN_IF_ERROR(job.CheckInitFromsBase(learners.model_fingerprint()));
  RETURN_IF_ERROR(CheckTeachersBase(job, learners.teacher_base_fingerprint()));
  if (MethodOf(job.spec).samples)
    RETURN_IF_ERROR(samplers.AwaitWorkers(learners.model_fingerprint(), learners.adapter()));
  cluster.SetPhase("evaluating");
  return evaluator.Run(samplers, learners, step, {});
}

}  // namespace cohort
