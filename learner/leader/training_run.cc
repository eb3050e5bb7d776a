#include "learner/leader/training_run.h"

#include <algorithm>
#include <cmath>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "learner/batch/reward_failures.h"
#include "learner/batch/schedule.h"
#include "learner/batch/step_window.h"
#include "learner/batch/trend.h"
#include "learner/batch/warnings.h"
#include "learner/leader/evaluator.h"
#include "learner/leader/learn_step.h"
#include "learner/leader/row_validator.h"
#include "learner/leader/run_setup.h"
#include "learner/output/adapter_record.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// This many steps in a row without a finite gradient end the job.
constexpr int kMostSkippedSteps = 5;

double SecondsBetween(absl::Time from, absl::Time to) { return absl::ToDoubleSeconds(to - from); }

// Each step goes: wait for its groups, learn, sync the workers, evaluate, release more prompts,
// save.
class TrainingRun {
 public:
  TrainingRun(Cluster& cluster, const Reporter& reporter, RunSetup& setup, OutputFolder& output)
      : cluster_(cluster),
        reporter_(reporter),
        setup_(setup),
        spec_(setup.job.spec),
        output_(output),
        total_steps_(setup.total_steps),
        state_(setup.state),
        loader_(*setup.rows, spec_, setup.rewards, reporter),
        window_(spec_, total_steps_ - state_.step()),
        warnings_(spec_),
        session_(cluster, reporter) {}

  absl::Status Run(const std::string& job_yaml) {
    const bool finished = setup_.Finished();
    if (!finished) {
      if (const absl::Status status = Load(); !status.ok()) return Fail(status);
      RETURN_IF_ERROR(CompareWeights());
    }
    RETURN_IF_ERROR(output_.Begin(job_yaml));
    if (output_.resumed()) reporter_.ResumedFrom(state_.step());
    if (const absl::Status status = finished ? absl::OkStatus() : Train(); !status.ok())
      return Fail(status);
    const bool best = spec_.load_best_model_at_end() && state_.has_best_step();
    if (best)
      reporter_.Phase(absl::StrCat("the best held-out reward was at step ", state_.best_step()));
    const v1::AdapterRecord record = RecordOf(state_, best ? state_.best_step() : state_.step());
    RETURN_IF_ERROR(output_.Publish(record));
    if (!record.warning().empty()) reporter_.Warn(record.warning());
    return absl::OkStatus();
  }

 private:
  absl::Status Fail(const absl::Status& status) {
    // Nothing is pruned, since what went wrong may have spoilt this adapter.
    const absl::Status saved =
        unsaved_ && state_known_ && state_.step() > 0 ? Save() : absl::OkStatus();
    if (!saved.ok()) reporter_.Warn(absl::StrCat("no checkpoint was saved: ", saved.message()));
    output_.NoteFailure(status);
    return status;
  }

  absl::Status Load() {
    loader_.Seek(state_.position());
    const bool gpu = cluster_.ranks().on_gpu();
    v1::RowSizes rows;
    RETURN_IF_ERROR(loader_.Measure(gpu, rows));
    if (setup_.held_out_rows) {
      evaluator_.emplace(*setup_.held_out_rows, spec_, setup_.rewards, reporter_);
      RETURN_IF_ERROR(evaluator_->Measure(gpu, rows));
    }
    const int64_t end =
        state_.position() + int64_t{total_steps_ - state_.step()} * spec_.prompts_per_step();
    validator_.emplace(
        RowValidator::Rows{*setup_.rows, setup_.held_out_rows.get(), state_.position(), end}, spec_,
        setup_.rewards, reporter_);
    return session_.Load({.job = setup_.job,
                          .rewards = setup_.rewards,
                          .rows = rows,
                          .checkpoint = output_.resumed_path(),
                          .version = state_.step(),
                          .total_steps = total_steps_});
  }

  absl::Status CompareWeights() {
    const uint64_t loaded = session_.fingerprint();
    if (output_.resumed() && state_.model_fingerprint() != loaded)
      return OtherModelError(spec_, "weights or config");
    if (setup_.job.init_from_fingerprint.value_or(loaded) != loaded) {
      reporter_.Warn("the adapter in lora.init_from was trained on another model than " +
                     spec_.model());
    }
    state_.set_model_fingerprint(loaded);
    return absl::OkStatus();
  }

  absl::Status Train() {
    RETURN_IF_ERROR(session_.AwaitWorkers());
    step_began_ = absl::Now();
    while (true) {
      ASSIGN_OR_RETURN(const std::optional<double> held_out, Evaluate());
      // A failure must not cost the record of a new best.
      const absl::Status released = Release();
      RETURN_IF_ERROR(SaveIfDue(held_out));
      RETURN_IF_ERROR(released);
      if (state_.step() == total_steps_) return validator_->Finish();
      RETURN_IF_ERROR(Step());
    }
  }

  // Returns the held-out reward, if this step has one.
  absl::StatusOr<std::optional<double>> Evaluate() {
    if (!setup_.EvaluationDue()) return std::nullopt;
    const absl::Time began = absl::Now();
    ASSIGN_OR_RETURN(Evaluation evaluation,
                     evaluator_->Run(session_, state_.step(), [this](v1::Group group) {
                       window_.Deliver(std::move(group));
                     }));
    const Metrics& metrics = evaluation.metrics;
    step_began_ += absl::Now() - began;
    state_known_ = false;
    RETURN_IF_ERROR(output_.logs().AddEvaluation(state_.step(), metrics));
    if (spec_.log_completions())
      RETURN_IF_ERROR(output_.logs().AddHeldOutCompletions(evaluation.completions));
    state_.set_evaluated_step(state_.step());
    state_known_ = unsaved_ = true;
    reporter_.Evaluation(state_.step(), total_steps_, metrics);
    if (spec_.log_completions()) reporter_.WorstHeldOut(std::move(evaluation.worst));
    return metrics.at("reward");
  }

  // Hands out the prompts that the current policy version allows.
  absl::Status Release() {
    v1::Sampling sampling;
    sampling.set_samples(spec_.num_generations());
    sampling.set_max_tokens(spec_.max_completion_length());
    sampling.set_temperature(spec_.temperature());
    sampling.set_top_p(spec_.top_p());
    sampling.set_top_k(spec_.top_k());
    Assignments released;
    while (window_.Room() > 0 && reporter_.CheckStop().ok()) {
      ASSIGN_OR_RETURN(std::optional<PromptLoader::Item> item, loader_.Next());
      released.push_back(
          session_.NewAssignment(std::move(item->prompt), sampling,
                                 RandomKey(spec_.seed(), Stream::kSampling, item->position),
                                 state_.step() + window_.StepsAhead()));
      window_.Push(item->position, released.back());
    }
    session_.Submit(released);
    return absl::OkStatus();
  }

  absl::StatusOr<StepWindow::Step> AwaitGroups() {
    cluster_.SetPhase("generating");
    RETURN_IF_ERROR(reporter_.CheckStop());
    while (true) {
      RETURN_IF_ERROR(validator_->Poll());
      Assignments again;
      ASSIGN_OR_RETURN(std::optional<StepWindow::Step> step, window_.TakeStep(again));
      cluster_.Edit([&](v1::ClusterStatus& status) { status.set_groups_ready(window_.arrived()); });
      if (step) return *std::move(step);
      session_.Submit(again);
      RETURN_IF_ERROR(Release());
      ASSIGN_OR_RETURN(std::vector<v1::Group> groups, session_.Collect());
      for (v1::Group& group : groups) window_.Deliver(std::move(group));
    }
  }

  absl::Status Step() {
    ASSIGN_OR_RETURN(const StepWindow::Step groups, AwaitGroups());
    const absl::Time sampled = absl::Now();
    cluster_.SetPhase("learning");
    ASSIGN_OR_RETURN(StepResult result,
                     LearnStep(session_, state_, groups.rollouts,
                               LearningRate(spec_, state_.step(), total_steps_),
                               reporter_.control().stop_requested, state_known_));
    const absl::Time learned = absl::Now();
    state_.set_step(state_.step() + 1);
    state_.set_position(groups.next_serial);
    state_.set_updates(state_.updates() + result.updates);
    state_.set_skipped_updates(state_.skipped_updates() + spec_.num_iterations() - result.updates);
    unsaved_ = true;

    // The step has been taken, so it is logged whatever happens next.
    cluster_.SetPhase("syncing");
    absl::Status status = session_.SyncWorkers();
    const absl::Time synced = absl::Now();
    if (status.ok() && !setup_.EvaluationDue()) status = Release();
    result.metrics.insert({{"time/rollout", SecondsBetween(step_began_, sampled)},
                           {"time/learn", SecondsBetween(sampled, learned)},
                           {"time/sync", SecondsBetween(learned, synced)},
                           {"step_time", SecondsBetween(step_began_, synced)}});
    step_began_ = synced;
    state_known_ = false;
    RETURN_IF_ERROR(Log(groups, result));
    state_known_ = true;
    RETURN_IF_ERROR(status);

    skipped_in_a_row_ = result.updates == 0 ? skipped_in_a_row_ + 1 : 0;
    if (skipped_in_a_row_ < kMostSkippedSteps) return absl::OkStatus();
    return Fault("the gradient was not finite in ", kMostSkippedSteps, " steps in a row. Lower ",
                 "learning_rate, or check the rewards' scale and the GPUs with `cohort doctor`.");
  }

  absl::Status Log(const StepWindow::Step& groups, StepResult& result) {
    const int step = state_.step();
    // Replaced groups count too, or dynamic sampling would hide how well the policy does.
    RolloutStats stats(spec_, step - 1);
    RewardFailures failures(spec_);
    for (const auto* part : {&groups.rollouts, &groups.replaced}) {
      for (size_t i = 0; i < part->size(); ++i) {
        stats.Add((*part)[i].group);
        failures.Add((*part)[i].group);
        if (!spec_.log_completions()) continue;
        const bool replaced = part == &groups.replaced;
        RETURN_IF_ERROR(output_.logs().AddCompletions(
            spec_, step, (*part)[i], result.advantages[replaced ? 0 : i], replaced));
      }
    }
    Metrics& metrics = result.metrics;
    metrics.merge(stats.ForStep());
    metrics["tokens_per_second"] = metrics["completion_tokens"] / metrics["step_time"];
    metrics["epoch"] =
        static_cast<double>(state_.position()) / static_cast<double>(state_.dataset_rows());
    metrics["skipped_steps"] = static_cast<double>(state_.skipped_updates());
    metrics["replaced_groups"] = static_cast<double>(groups.replaced.size());
    RETURN_IF_ERROR(output_.logs().AddStep(step, metrics));
    FollowStep(metrics, stats.highest_reward(), *state_.mutable_trend());

    reporter_.Step(step, total_steps_, metrics);
    if (spec_.log_completions()) reporter_.Example(step, groups.rollouts[0], result.advantages[0]);
    if (result.updates < spec_.num_iterations()) {
      reporter_.Warn(absl::StrCat("step ", step, " was skipped, since its gradient is not finite"));
    }
    for (const std::string& warning : failures.Warnings(absl::StrCat("step ", step)))
      reporter_.Warn(warning);
    for (const std::string& warning : warnings_.AfterStep(metrics, state_.trend()))
      reporter_.Warn(warning);
    return absl::OkStatus();
  }

  absl::Status SaveIfDue(std::optional<double> held_out) {
    const int step = state_.step();
    const bool best = held_out && std::isfinite(*held_out) &&
                      (!state_.has_best_step() || *held_out > state_.best_reward());
    const bool regular = step > 0 && spec_.save_steps() > 0 && step % spec_.save_steps() == 0;
    if (!unsaved_ ||
        !(regular || step == total_steps_ || (best && spec_.load_best_model_at_end()))) {
      return absl::OkStatus();
    }
    if (best) {
      state_.set_best_step(step);
      state_.set_best_reward(*held_out);
    }
    RETURN_IF_ERROR(Save());
    output_.Prune(state_);
    return absl::OkStatus();
  }

  absl::Status Save() {
    cluster_.SetPhase("saving");
    unsaved_ = false;  // A save that fails is not tried again on the way out.
    RETURN_IF_ERROR(output_.Save(state_, [this](const fs::path& folder) {
      v1::RankCommand command;
      command.set_save_state(folder);
      return cluster_.ranks().RunLocally(std::move(command));
    }));
    reporter_.Checkpoint(state_.step());
    return absl::OkStatus();
  }

  Cluster& cluster_;
  const Reporter& reporter_;
  const RunSetup& setup_;
  const v1::JobSpec& spec_;
  OutputFolder& output_;
  const int total_steps_;
  v1::CheckpointState& state_;
  bool state_known_ = true;  // Whether `state_`, the logs and rank 0's tensors agree.
  bool unsaved_ = false;
  int skipped_in_a_row_ = 0;
  absl::Time step_began_;
  PromptLoader loader_;
  std::optional<Evaluator> evaluator_;
  std::optional<RowValidator> validator_;
  StepWindow window_;
  Warnings warnings_;
  Session session_;
};

}  // namespace

absl::Status TrainJob(Cluster& cluster, const v1::JobSpec& spec, OutputFolder& output,
                      const JobControl& control,
                      const std::function<std::string(const v1::JobSpec&)>& to_yaml) {
  cluster.SetPhase("loading");
  const absl::Cleanup idle = [&] {
    cluster.Edit([](v1::ClusterStatus& status) { status.set_groups_ready(0); });
    cluster.SetPhase("idle");
  };
  const Reporter reporter(control);
  return Catching([&]() -> absl::Status {
    ASSIGN_OR_RETURN(RunSetup setup, SetUpRun(cluster, spec, output, reporter));
    return TrainingRun(cluster, reporter, setup, output).Run(to_yaml(setup.job.spec));
  });
}

}  // namespace cohort
