#include "learner/leader/training_run.h"

#include "absl/time/clock.h"
#include "job/file/job_file.h"
#include "job/methods.h"
#include "learner/batch/schedule.h"
#include "learner/leader/run_record.h"
#include "learner/leader/step_source.h"
#include "learner/leader/teacher.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// This many steps in a row without a finite gradient end the job.
constexpr int kMostSkippedSteps = 5;

double SecondsBetween(absl::Time from, absl::Time to) { return absl::ToDoubleSeconds(to - from); }

class TrainingRun {
 public:
  TrainingRun(ClusterJob& cluster, const Reporter& reporter, RunSetup& setup, OutputFolder& output)
      : cluster_(cluster),
        reporter_(reporter),
        setup_(setup),
        spec_(setup.job.spec),
        state_(setup.state),
        output_(output),
        learners_(cluster, reporter),
        samplers_(cluster, reporter),
        rows_(setup, reporter),
        steps_(StepSource::For(cluster, setup, rows_, samplers_, reporter)),
        record_(setup, output, learners_, reporter) {}

  absl::Status Run() {
    const bool finished = setup_.Finished();
    if (!finished) {
      RETURN_IF_ERROR(Noted(Load()));
      RETURN_IF_ERROR(CompareWeights());
    }
    output_.ApplyLowerLimit(spec_.save_total_limit());
    RETURN_IF_ERROR(output_.Begin(JobToYaml(spec_)));
    if (output_.resumed()) reporter_.ResumedFrom(state_.step());
    if (!finished) RETURN_IF_ERROR(Noted(Train()));
    return record_.Publish();
  }

 private:
  absl::Status Train() {
    if (MethodOf(spec_).samples) {
      RETURN_IF_ERROR(samplers_.AwaitWorkers(learners_.model_fingerprint(), learners_.adapter()));
      RecordKernels(samplers_.kernel_winners());
    }
    RecordKernels(learners_.kernel_winners());
    reporter_.control().loaded();
    step_began_ = absl::Now();
    while (true) {
      if (setup_.EvaluationDue()) RETURN_IF_ERROR(Evaluate());
      // Workers sample during a save, and a bad row must not cost the record of a new best.
      const absl::Status released = steps_->Release();
      RETURN_IF_ERROR(record_.SaveIfDue());
      RETURN_IF_ERROR(released);
      if (state_.step() == setup_.total_steps) return rows_.Finish();
      RETURN_IF_ERROR(Step());
    }
  }

  absl::Status Step() {
    // Prompts go out, and come back as scored groups.
    ASSIGN_OR_RETURN(const StepWindow::Step groups, steps_->AwaitStep());

    // The ranks share the groups, and make one update.
    ASSIGN_OR_RETURN(ClusterJob::Turn turn, cluster_.AwaitTurn(FairShare::Work::kStep));
    const absl::Time admitted = absl::Now();
    const double learning_rate = LearningRate(spec_, state_.step(), setup_.total_steps);
    ASSIGN_OR_RETURN(StepResult result, learners_.Learn(state_, groups.rollouts, learning_rate));
    const absl::Time learned = absl::Now();
    Advance(groups, result);

    // The workers get the new adapter, and with it more prompts.
    absl::Status status = steps_->SetAdapter(learners_.adapter());
    const absl::Time synced = absl::Now();
    turn.reset();
    if (status.ok() && !setup_.EvaluationDue()) status = steps_->Release();

    // The step has been taken, so it is logged whatever came of that.
    result.metrics.insert({{"time/rollout", SecondsBetween(step_began_, admitted)},
                           {"time/learn", SecondsBetween(admitted, learned)},
                           {"time/sync", SecondsBetween(learned, synced)},
                           {"step_time", SecondsBetween(step_began_, synced)}});
    step_began_ = synced;
    RETURN_IF_ERROR(record_.AddStep(groups, std::move(result)));
    RETURN_IF_ERROR(status);
    if (skipped_in_a_row_ < kMostSkippedSteps) return absl::OkStatus();
    return Fault("the gradient was not finite in ", kMostSkippedSteps, " steps in a row. Lower ",
                 "learning_rate, or check the rewards' scale and the GPUs with `cohort doctor`.");
  }

  void Advance(const StepWindow::Step& groups, const StepResult& result) {
    state_.set_step(state_.step() + 1);
    state_.set_position(groups.next_serial);
    state_.set_updates(state_.updates() + result.updates);
    state_.set_skipped_updates(state_.skipped_updates() + spec_.num_iterations() - result.updates);
    skipped_in_a_row_ = result.updates == 0 ? skipped_in_a_row_ + 1 : 0;
  }

  absl::Status Evaluate() {
    cluster_.SetPhase("evaluating");
    const absl::Time began = absl::Now();
    const auto training_group = [this](v1::Group group) { steps_->Deliver(std::move(group)); };
    ASSIGN_OR_RETURN(Evaluation evaluation,
                     evaluator_->Run(samplers_, learners_, state_.step(), training_group));
    step_began_ += absl::Now() - began;
    return record_.AddEvaluation(std::move(evaluation));
  }

  absl::Status Load() {
    const bool gpu = cluster_.ranks().on_gpu();
    v1::StartLearning start = setup_.job.StartCommand();
    start.set_checkpoint(output_.resumed_path());
    start.set_trains(true);
    *start.mutable_kernel_winners() = state_.kernel_winners();
    RETURN_IF_ERROR(rows_.Measure(gpu, *start.mutable_rows()));
    if (setup_.held_out_rows) {
      evaluator_.emplace(*setup_.held_out_rows, spec_, *setup_.rewards, reporter_);
      RETURN_IF_ERROR(evaluator_->Measure(gpu, *start.mutable_rows()));
    }
    RETURN_IF_ERROR(CheckTeacherReads(setup_.job, start.rows()));
    reporter_.Phase("loading " + spec_.model());
    if (Generates(spec_))
      samplers_.Begin(setup_.rewards->spec(), start, setup_.total_steps,
                      setup_.job.config.vocab_size, state_.inputs().start_time());
    return learners_.Load(start, state_.step());
  }

  absl::Status CompareWeights() {
    const uint64_t loaded = learners_.model_fingerprint();
    if (output_.resumed() && state_.model_fingerprint() != loaded)
      return OtherModelError(spec_, "weights or config");
    RETURN_IF_ERROR(setup_.job.CheckInitFromsBase(loaded));
    RETURN_IF_ERROR(CheckTeachersBase(setup_.job, learners_.teacher_base_fingerprint()));
    if (output_.resumed() && state_.teacher_fingerprint() != learners_.teacher_fingerprint()) {
      RETURN_IF_ERROR(JudgeChanges({{"teacher", "the teacher's weights or adapter have changed"}},
                                   spec_, output_, reporter_));
      ForgetBest(state_);
    }
    state_.set_model_fingerprint(loaded);
    state_.set_teacher_fingerprint(learners_.teacher_fingerprint());
    return absl::OkStatus();
  }

  void RecordKernels(const auto& winners) {
    for (const auto& [contest, winner] : winners)
      (*state_.mutable_kernel_winners())[contest] = winner;
  }

  absl::Status Noted(const absl::Status& status) {
    if (!status.ok()) record_.NoteFailure(status);
    return status;
  }

  ClusterJob& cluster_;
  const Reporter& reporter_;
  const RunSetup& setup_;
  const v1::JobSpec& spec_;
  v1::CheckpointState& state_;
  OutputFolder& output_;
  Learners learners_;
  Samplers samplers_;
  TrainingRows rows_;
  const std::unique_ptr<StepSource> steps_;
  RunRecord record_;
  std::optional<Evaluator> evaluator_;
  int skipped_in_a_row_ = 0;
  absl::Time step_began_;
};

}  // namespace

absl::Status TrainJob(Cluster& cluster, const v1::JobSpec& spec, OutputFolder& output,
                      const JobControl& control) {
  ClusterJob job(cluster, control);
  const Reporter reporter(control);
  return Catching([&]() -> absl::Status {
    ASSIGN_OR_RETURN(RunSetup setup, SetUpRun(job, spec, output, reporter));
    return TrainingRun(job, reporter, setup, output).Run();
  });
}

}  // namespace cohort
