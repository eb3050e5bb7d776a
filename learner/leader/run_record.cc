#include "learner/leader/run_record.h"

#include <cmath>

#include "job/methods.h"
#include "learner/batch/trend.h"
#include "learner/output/adapter_record.h"
#include "runtime/base/status.h"

namespace cohort {

absl::Status RunRecord::AddGroups(const StepWindow::Step& groups, const StepResult& result,
                                  RolloutStats& stats, RewardFailures& failures) {
  // Replaced groups count too, or dynamic sampling would hide how well the policy does.
  for (const auto* part : {&groups.rollouts, &groups.replaced}) {
    for (size_t i = 0; i < part->size(); ++i) {
      stats.Add((*part)[i].group);
      failures.Add((*part)[i].group);
      if (!spec_.log_completions()) continue;
      const bool replaced = part == &groups.replaced;
      RETURN_IF_ERROR(output_.logs().AddCompletions(spec_, state_.step(), (*part)[i],
                                                    result.advantages[replaced ? 0 : i], replaced));
    }
  }
  return absl::OkStatus();
}

absl::Status RunRecord::AddStep(const StepWindow::Step& groups, StepResult result) {
  unsaved_ = logs_behind_ = true;
  held_out_score_.reset();
  const int step = state_.step();
  const bool sampled = MethodOf(spec_).samples;
  RolloutStats stats(spec_, step - 1);
  RewardFailures failures(spec_);
  Metrics& metrics = result.metrics;
  if (sampled) {
    RETURN_IF_ERROR(AddGroups(groups, result, stats, failures));
    metrics.merge(stats.ForStep());
    metrics["replaced_groups"] = static_cast<double>(groups.replaced.size());
  }
  const double tokens =
      sampled ? metrics["completion_tokens"] : metrics["rank_tokens/mean"] * learners_.size();
  metrics["tokens_per_second"] = tokens / metrics["step_time"];
  metrics["epoch"] =
      static_cast<double>(state_.position()) / static_cast<double>(state_.dataset_rows());
  metrics["skipped_steps"] = static_cast<double>(state_.skipped_updates());
  RETURN_IF_ERROR(output_.logs().AddStep(step, metrics));
  FollowStep(metrics, stats.highest_reward(), *state_.mutable_trend());
  logs_behind_ = false;

  reporter_.Step(step, total_steps_, metrics);
  if (result.updates < spec_.num_iterations()) {
    reporter_.Warn(absl::StrCat("step ", step, " was skipped, since its gradient is not finite"));
  }
  if (!sampled) return absl::OkStatus();
  if (spec_.log_completions()) reporter_.Example(step, groups.rollouts[0], result.advantages[0]);
  for (const std::string& warning : failures.Warnings(absl::StrCat("step ", step)))
    reporter_.Warn(warning);
  for (const std::string& warning : warnings_.AfterStep(metrics, state_.trend()))
    reporter_.Warn(warning);
  return absl::OkStatus();
}

absl::Status RunRecord::AddEvaluation(Evaluation evaluation) {
  unsaved_ = logs_behind_ = true;
  RETURN_IF_ERROR(output_.logs().AddEvaluation(state_.step(), evaluation.metrics));
  if (spec_.log_completions() && Generates(spec_))
    RETURN_IF_ERROR(output_.logs().AddHeldOutCompletions(evaluation.completions));
  state_.set_evaluated_step(state_.step());
  logs_behind_ = false;
  const std::string metric = BestMetric(spec_);
  held_out_score_ = evaluation.metrics.at(metric) * (metric == "loss" ? -1 : 1);
  reporter_.Evaluation(state_.step(), total_steps_, evaluation.metrics);
  if (spec_.log_completions()) reporter_.WorstHeldOut(std::move(evaluation.worst));
  return absl::OkStatus();
}

absl::Status RunRecord::SaveIfDue() {
  const int step = state_.step();
  const bool best = held_out_score_ && std::isfinite(*held_out_score_) &&
                    (!state_.has_best_step() || *held_out_score_ > state_.best_reward());
  const bool regular = step > 0 && spec_.save_steps() > 0 && step % spec_.save_steps() == 0;
  if (!unsaved_ || !(regular || step == total_steps_ || (best && spec_.load_best_model_at_end()))) {
    return absl::OkStatus();
  }
  if (best) {
    state_.set_best_step(step);
    state_.set_best_reward(*held_out_score_);
  }
  return Save(/*prune=*/true);
}

absl::Status RunRecord::Save(bool prune) {
  unsaved_ = false;  // A save that fails is not tried again on the way out.
  RETURN_IF_ERROR(
      output_.Save(state_, [this](const fs::path& folder) { return learners_.Save(folder); }));
  if (prune) output_.Prune(state_);  // First, since a service measures the folder at the event.
  reporter_.Checkpoint(state_.step());
  return absl::OkStatus();
}

absl::Status RunRecord::Publish() {
  const bool best = spec_.load_best_model_at_end() && state_.has_best_step();
  if (best)
    reporter_.Phase(
        absl::StrCat("the best held-out ", BestMetric(spec_), " was at step ", state_.best_step()));
  const v1::AdapterRecord record = RecordOf(state_, best ? state_.best_step() : state_.step());
  RETURN_IF_ERROR(output_.Publish(record));
  if (!record.warning().empty()) reporter_.Warn(record.warning());
  return absl::OkStatus();
}

void RunRecord::NoteFailure(const absl::Status& status) {
  if (unsaved_ && !logs_behind_ && learners_.can_save() && state_.step() > 0) {
    // Nothing is pruned, since what went wrong may have spoilt this adapter.
    const absl::Status saved = Save(/*prune=*/false);
    if (!saved.ok()) reporter_.Warn(absl::StrCat("no checkpoint was saved: ", saved.message()));
  }
  output_.NoteFailure(status);
}

}  // namespace cohort
