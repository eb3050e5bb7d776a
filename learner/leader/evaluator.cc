#include "learner/leader/evaluator.h"

#include "learner/plan/step_window.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<std::unique_ptr<Evaluator>> Evaluator::Open(const ResolvedJob& job,
                                                           const RewardHooks& rewards,
                                                           const Reporter& reporter) {
  ASSIGN_OR_RETURN(auto source, PromptSource::Open(job.spec, PromptSource::Split::kEval,
                                                   job.model_folder, reporter.control().paths));
  std::unique_ptr<Evaluator> evaluator(
      new Evaluator(std::move(source), job.spec, rewards, reporter));
  return evaluator;
}

absl::Status Evaluator::Measure(bool gpu, v1::RowSizes& sizes) {
  feeder_.Seek(0, source_->size());
  return feeder_.Measure(gpu, sizes);
}

absl::Status Evaluator::Sample(Session& session, int step,
                               const std::function<void(const v1::Group&)>& take,
                               const std::function<void(v1::Group)>& other) {
  v1::Sampling sampling;
  sampling.set_samples(spec_.eval().num_generations());
  sampling.set_max_tokens(spec_.eval().max_completion_length());
  sampling.set_temperature(spec_.eval().temperature());
  sampling.set_top_p(spec_.eval().top_p());
  sampling.set_top_k(spec_.eval().top_k());

  feeder_.Seek(0, source_->size());
  std::map<uint64_t, std::optional<v1::Group>> out;
  for (bool more = true; more || !out.empty();) {
    Assignments next;
    // Enough to keep the workers busy while the oldest group is still out.
    const int limit = std::max(2 * session.cluster().workers().capacity(), 1);
    while (more && std::ssize(out) < limit) {
      ASSIGN_OR_RETURN(std::optional<Feeder::Item> item, feeder_.Next());
      more = item.has_value();
      if (!more) break;
      const uint64_t key = RandomKey(spec_.seed(), Stream::kEvaluation, item->position);
      next.push_back(session.NewAssignment(std::move(item->prompt), sampling, key, step));
      out[next.back()->id()];
    }
    session.Submit(next);
    ASSIGN_OR_RETURN(std::vector<v1::Group> groups, session.Collect());
    for (v1::Group& group : groups) {
      if (const auto own = out.find(group.id()); own != out.end()) {
        own->second = std::move(group);
      } else {
        other(std::move(group));
      }
    }
    for (; !out.empty() && out.begin()->second; out.erase(out.begin())) take(*out.begin()->second);
  }
  return absl::OkStatus();
}

absl::StatusOr<Figures> Evaluator::Run(Session& session, int step,
                                       const std::function<void(v1::Group)>& other) {
  session.cluster().SetPhase("evaluating");
  for (int round = 1;; ++round) {
    RolloutTally tally(spec_, step);
    RewardFailures failures(spec_);
    const auto take = [&](const v1::Group& group) {
      tally.Add(group);
      failures.Add(group);
    };
    RETURN_IF_ERROR(Sample(session, step, take, other));
    if (failures.Check().ok()) return tally.ForEvaluation();
    if (round == kRewardRounds) return failures.Check();
  }
}

absl::StatusOr<Figures> EvaluateJob(Cluster& cluster, const v1::JobSpec& spec,
                                    const JobControl& control) {
  const Reporter reporter(control);
  ASSIGN_OR_RETURN(const ResolvedJob job,
                   ResolveJob(spec, nullptr, cluster.ranks().on_gpu(), control.stop_requested));
  ASSIGN_OR_RETURN(const auto evaluator, Evaluator::Open(job, cluster.options().rewards, reporter));
  v1::RowSizes rows;
  RETURN_IF_ERROR(evaluator->Measure(cluster.ranks().on_gpu(), rows));
  Session session(cluster, reporter);
  RETURN_IF_ERROR(session.Load(
      {.job = job, .rows = rows, .trains = false, .total_steps = std::max(spec.max_steps(), 1)}));
  RETURN_IF_ERROR(session.AwaitWorkers());
  return evaluator->Run(session, 0, {});
}

}  // namespace cohort
