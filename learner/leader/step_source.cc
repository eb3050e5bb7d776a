#include "learner/leader/step_source.h"

#include "job/methods.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

class SampledSteps : public StepSource {
 public:
  SampledSteps(ClusterJob& cluster, const RunSetup& setup, TrainingRows& rows, Samplers& samplers,
               const Reporter& reporter)
      : cluster_(cluster),
        setup_(setup),
        spec_(setup.job.spec),
        rows_(rows),
        samplers_(samplers),
        reporter_(reporter),
        window_(spec_, setup.total_steps - setup.state.step()) {}

  absl::StatusOr<StepWindow::Step> AwaitStep() override {
    cluster_.SetPhase("generating");
    RETURN_IF_ERROR(reporter_.CheckStop());
    while (true) {
      RETURN_IF_ERROR(rows_.Poll());
      Assignments again;
      ASSIGN_OR_RETURN(std::optional<StepWindow::Step> step, window_.TakeStep(again));
      cluster_.SetGroupsReady(window_.arrived());
      if (step) return *std::move(step);
      samplers_.Submit(again);
      RETURN_IF_ERROR(Release());
      ASSIGN_OR_RETURN(std::vector<v1::Group> groups, samplers_.Collect());
      for (v1::Group& group : groups) window_.Deliver(std::move(group));
    }
  }

  absl::Status SetAdapter(AdapterVersion adapter) override {
    cluster_.SetPhase("syncing");
    return samplers_.SetAdapter(adapter);
  }

  absl::Status Release() override {
    v1::Sampling sampling;
    sampling.set_samples(spec_.num_generations());
    sampling.set_max_tokens(spec_.max_completion_length());
    sampling.set_temperature(spec_.temperature());
    sampling.set_top_p(spec_.top_p());
    sampling.set_top_k(spec_.top_k());
    Assignments released;
    while (window_.Room() > 0 && reporter_.CheckStop().ok()) {
      ASSIGN_OR_RETURN(PromptLoader::Item item, rows_.Next());
      released.push_back(
          samplers_.NewAssignment(std::move(item.prompt), sampling,
                                  RandomKey(spec_.seed(), Stream::kSampling, item.position),
                                  setup_.state.step() + window_.StepsAhead()));
      window_.Push(item.position, released.back());
    }
    samplers_.SubmitAhead(released, window_.TakeDue());
    return absl::OkStatus();
  }

  void Deliver(v1::Group group) override { window_.Deliver(std::move(group)); }

 private:
  ClusterJob& cluster_;
  const RunSetup& setup_;
  const v1::JobSpec& spec_;
  TrainingRows& rows_;
  Samplers& samplers_;
  const Reporter& reporter_;
  StepWindow window_;
};

class AnsweredSteps : public StepSource {
 public:
  AnsweredSteps(int rows_per_step, TrainingRows& rows, const Reporter& reporter)
      : rows_per_step_(rows_per_step), rows_(rows), reporter_(reporter) {}

  absl::StatusOr<StepWindow::Step> AwaitStep() override {
    RETURN_IF_ERROR(rows_.Poll());
    StepWindow::Step step;
    while (std::ssize(step.rollouts) < rows_per_step_) {
      RETURN_IF_ERROR(reporter_.CheckStop());
      ASSIGN_OR_RETURN(PromptLoader::Item item, rows_.Next());
      step.rollouts.push_back(Rollout::Unsampled(item.position, std::move(item.prompt)));
      step.next_serial = item.position + 1;
    }
    return step;
  }

 private:
  const int rows_per_step_;
  TrainingRows& rows_;
  const Reporter& reporter_;
};

}  // namespace

std::unique_ptr<StepSource> StepSource::For(ClusterJob& cluster, const RunSetup& setup,
                                            TrainingRows& rows, Samplers& samplers,
                                            const Reporter& reporter) {
  const v1::JobSpec& spec = setup.job.spec;
  if (MethodOf(spec).samples)
    return std::make_unique<SampledSteps>(cluster, setup, rows, samplers, reporter);
  return std::make_unique<AnsweredSteps>(spec.prompts_per_step(), rows, reporter);
}

}  // namespace cohort
