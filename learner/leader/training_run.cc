#include "learner/leader/training_run.h"

#include <algorithm>
#include <cmath>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "learner/leader/evaluator.h"
#include "learner/leader/learn_step.h"
#include "learner/output/output_folder.h"
#include "learner/output/resume.h"
#include "learner/plan/schedule.h"
#include "learner/plan/step_window.h"
#include "learner/plan/warnings.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// This many steps in a row without a finite gradient end the job.
constexpr int kMostSkippedSteps = 5;

double SecondsBetween(absl::Time from, absl::Time to) { return absl::ToDoubleSeconds(to - from); }

absl::Status CannotResume(const v1::JobSpec& spec, absl::string_view difference) {
  return InputError("cannot resume the run in ", spec.output_dir(), ": ", difference,
                    ". Undo the change, or choose another output_dir.");
}

// Each step goes: wait for its groups, learn, sync the workers, evaluate, release more prompts,
// save.
class TrainingRun {
 public:
  TrainingRun(Cluster& cluster, const Reporter& reporter, const ResolvedJob& job,
              const PromptSource& source, OutputFolder& output)
      : cluster_(cluster),
        reporter_(reporter),
        job_(job),
        spec_(job.spec),
        output_(output),
        total_steps_(TotalSteps(spec_, source.size())),
        state_(output.resumed().value_or(v1::CheckpointState())),
        feeder_(source, spec_, cluster.options().rewards, reporter),
        window_(spec_, total_steps_ - state_.step()),
        warnings_(spec_),
        session_(cluster, reporter) {
    *state_.mutable_job() = spec_;
    state_.set_dataset_rows(source.size());
  }

  absl::Status Run(const std::string& job_yaml) {
    if (state_.step() > total_steps_) {
      return CannotResume(
          spec_, absl::StrCat("it is at step ", state_.step(), ", past the job's ", total_steps_));
    }
    const bool finished = state_.step() == total_steps_ && !EvaluationDue();
    if (!finished) RETURN_IF_ERROR(Load());
    RETURN_IF_ERROR(output_.Begin(job_yaml));
    if (output_.resumed()) reporter_.ResumedFrom(state_.step());
    if (const absl::Status status = finished ? absl::OkStatus() : Train(); !status.ok()) {
      // Nothing is pruned, since what went wrong may have spoilt this adapter.
      const absl::Status saved =
          unsaved_ && state_known_ && state_.step() > 0 ? Save() : absl::OkStatus();
      if (!saved.ok()) reporter_.Warn(absl::StrCat("no checkpoint was saved: ", saved.message()));
      return status;
    }
    const bool best = spec_.load_best_model_at_end() && state_.has_best_step();
    if (best)
      reporter_.Phase(absl::StrCat("the best held-out reward was at step ", state_.best_step()));
    return output_.Publish(best ? state_.best_step() : state_.step());
  }

 private:
  absl::Status Load() {
    feeder_.Seek(state_.position());
    const bool gpu = cluster_.ranks().on_gpu();
    v1::RowSizes rows;
    RETURN_IF_ERROR(feeder_.Measure(gpu, rows));
    if (spec_.has_eval()) {
      ASSIGN_OR_RETURN(evaluator_, Evaluator::Open(job_, cluster_.options().rewards, reporter_));
      RETURN_IF_ERROR(evaluator_->Measure(gpu, rows));
    }
    RETURN_IF_ERROR(session_.Load({.job = job_,
                                   .rows = rows,
                                   .checkpoint = output_.resumed_path(),
                                   .version = state_.step(),
                                   .total_steps = total_steps_}));
    if (output_.resumed() && state_.model_fingerprint() != session_.fingerprint()) {
      return CannotResume(spec_, absl::StrCat("it began on another model than ", spec_.model()));
    }
    state_.set_model_fingerprint(session_.fingerprint());
    return absl::OkStatus();
  }

  absl::Status Train() {
    RETURN_IF_ERROR(session_.AwaitWorkers());
    step_began_ = absl::Now();
    while (true) {
      ASSIGN_OR_RETURN(const std::optional<double> held_out, Evaluate());
      RETURN_IF_ERROR(Release());
      RETURN_IF_ERROR(SaveIfDue(held_out));
      if (state_.step() == total_steps_) return absl::OkStatus();
      RETURN_IF_ERROR(Step());
    }
  }

  bool EvaluationDue() const {
    const int step = state_.step();
    const int every = spec_.eval().every_steps();
    if (!spec_.has_eval() || (state_.has_evaluated_step() && state_.evaluated_step() == step))
      return false;
    return step == 0 || step == total_steps_ || (every > 0 && step % every == 0);
  }

  // Returns the held-out reward, if this step has one.
  absl::StatusOr<std::optional<double>> Evaluate() {
    if (!EvaluationDue()) return std::nullopt;
    const absl::Time began = absl::Now();
    ASSIGN_OR_RETURN(const Figures figures,
                     evaluator_->Run(session_, state_.step(), [this](v1::Group group) {
                       window_.Deliver(std::move(group));
                     }));
    step_began_ += absl::Now() - began;
    state_known_ = false;
    RETURN_IF_ERROR(output_.logs().AddEvaluation(state_.step(), figures));
    state_.set_evaluated_step(state_.step());
    state_known_ = unsaved_ = true;
    reporter_.Evaluation(state_.step(), total_steps_, figures);
    return figures.at("reward");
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
    while (window_.Room() > 0) {
      ASSIGN_OR_RETURN(std::optional<Feeder::Item> item, feeder_.Next());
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
    if (status.ok() && !EvaluationDue()) status = Release();
    result.figures.insert({{"time/rollout", SecondsBetween(step_began_, sampled)},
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
    RolloutTally tally(spec_, step - 1);
    for (const auto* part : {&groups.rollouts, &groups.replaced}) {
      for (size_t i = 0; i < part->size(); ++i) {
        tally.Add((*part)[i].group);
        if (!spec_.log_completions()) continue;
        const bool replaced = part == &groups.replaced;
        RETURN_IF_ERROR(output_.logs().AddCompletions(
            step, (*part)[i], result.advantages[replaced ? 0 : i], replaced));
      }
    }
    Figures& figures = result.figures;
    figures.merge(tally.ForStep());
    figures["tokens_per_second"] = figures["completion_tokens"] / figures["step_time"];
    figures["epoch"] =
        static_cast<double>(state_.position()) / static_cast<double>(state_.dataset_rows());
    figures["skipped_steps"] = static_cast<double>(state_.skipped_updates());
    figures["replaced_groups"] = static_cast<double>(groups.replaced.size());
    RETURN_IF_ERROR(output_.logs().AddStep(step, figures));

    reporter_.Step(step, total_steps_, figures);
    if (spec_.log_completions()) reporter_.Example(step, groups.rollouts[0], result.advantages[0]);
    if (result.updates < spec_.num_iterations()) {
      reporter_.Warn(absl::StrCat("step ", step, " was skipped, since its gradient is not finite"));
    }
    for (const std::string& warning : warnings_.AfterStep(figures)) reporter_.Warn(warning);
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
  const ResolvedJob& job_;
  const v1::JobSpec& spec_;
  OutputFolder& output_;
  const int total_steps_;
  v1::CheckpointState state_;
  bool state_known_ = true;  // Whether `state_`, the logs and rank 0's tensors agree.
  bool unsaved_ = false;
  int skipped_in_a_row_ = 0;
  absl::Time step_began_;
  Feeder feeder_;
  std::unique_ptr<Evaluator> evaluator_;
  StepWindow window_;
  Warnings warnings_;
  Session session_;
};

}  // namespace

absl::Status TrainJob(Cluster& cluster, const v1::JobSpec& spec, const JobControl& control,
                      const std::function<std::string(const v1::JobSpec&)>& to_yaml) {
  cluster.SetPhase("loading");
  const absl::Cleanup idle = [&] {
    cluster.Edit([](v1::ClusterStatus& status) { status.set_groups_ready(0); });
    cluster.SetPhase("idle");
  };
  const Reporter reporter(control);
  return Catching([&]() -> absl::Status {
    for (const char* name : {"checkpoints", "adapter"}) {
      RETURN_IF_ERROR(control.paths.Check(fs::path(spec.output_dir()) / name));
    }
    ASSIGN_OR_RETURN(
        OutputFolder output,
        OutputFolder::Open(spec.output_dir(), [&](const auto& text) { reporter.Warn(text); }));
    const std::optional<v1::CheckpointState>& resumed = output.resumed();
    ASSIGN_OR_RETURN(const ResolvedJob job,
                     ResolveJob(spec, resumed ? &resumed->job() : nullptr, cluster.ranks().on_gpu(),
                                control.stop_requested));
    if (const absl::Status same =
            resumed ? CheckResumable(resumed->job(), job.spec) : absl::OkStatus();
        !same.ok()) {
      return CannotResume(spec, same.message());
    }
    ASSIGN_OR_RETURN(const auto source, PromptSource::Open(job.spec, PromptSource::Split::kTrain,
                                                           job.model_folder, control.paths));
    if (resumed && resumed->dataset_rows() != source->size()) {
      return CannotResume(spec, absl::StrCat("the dataset had ", resumed->dataset_rows(),
                                             " rows and now has ", source->size()));
    }
    return TrainingRun(cluster, reporter, job, *source, output).Run(to_yaml(job.spec));
  });
}

}  // namespace cohort
