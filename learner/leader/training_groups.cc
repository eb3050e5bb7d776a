#include "learner/leader/training_groups.h"

#include "runtime/base/random.h"
#include "runtime/base/status.h"

namespace cohort {

TrainingGroups::TrainingGroups(Cluster& cluster, const RunSetup& setup, Samplers& samplers,
                               const Reporter& reporter)
    : cluster_(cluster),
      setup_(setup),
      spec_(setup.job.spec),
      samplers_(samplers),
      reporter_(reporter),
      loader_(*setup.rows, spec_, setup.rewards, reporter),
      window_(spec_, setup.total_steps - setup.state.step()) {}

absl::Status TrainingGroups::Measure(bool gpu, v1::RowSizes& sizes) {
  const int64_t begin = setup_.state.position();
  const int64_t steps = setup_.total_steps - setup_.state.step();
  loader_.Seek(begin);
  RETURN_IF_ERROR(loader_.Measure(gpu, sizes));
  validator_.emplace(RowValidator::Rows{*setup_.rows, setup_.held_out_rows.get(), begin,
                                        begin + steps * spec_.prompts_per_step()},
                     spec_, setup_.rewards, reporter_);
  return absl::OkStatus();
}

absl::Status TrainingGroups::Release() {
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
        samplers_.NewAssignment(std::move(item->prompt), sampling,
                                RandomKey(spec_.seed(), Stream::kSampling, item->position),
                                setup_.state.step() + window_.StepsAhead()));
    window_.Push(item->position, released.back());
  }
  samplers_.Submit(released);
  return absl::OkStatus();
}

absl::StatusOr<StepWindow::Step> TrainingGroups::AwaitStep() {
  cluster_.SetPhase("generating");
  RETURN_IF_ERROR(reporter_.CheckStop());
  while (true) {
    RETURN_IF_ERROR(validator_->Poll());
    Assignments again;
    ASSIGN_OR_RETURN(std::optional<StepWindow::Step> step, window_.TakeStep(again));
    cluster_.Edit([&](v1::ClusterStatus& status) { status.set_groups_ready(window_.arrived()); });
    if (step) return *std::move(step);
    samplers_.Submit(again);
    RETURN_IF_ERROR(Release());
    ASSIGN_OR_RETURN(std::vector<v1::Group> groups, samplers_.Collect());
    for (v1::Group& group : groups) window_.Deliver(std::move(group));
  }
}

}  // namespace cohort
