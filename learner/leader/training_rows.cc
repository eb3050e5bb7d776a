#include "learner/leader/training_rows.h"

#include "job/methods.h"
#include "runtime/base/status.h"

namespace cohort {

absl::Status TrainingRows::Measure(bool gpu, v1::RowSizes& sizes) {
  const v1::JobSpec& spec = setup_.job.spec;
  const int64_t begin = setup_.state.position();
  const int64_t steps = setup_.total_steps - setup_.state.step();
  loader_.Seek(begin);
  RETURN_IF_ERROR(loader_.Measure(gpu, sizes));
  validator_.emplace(RowValidator::Rows{*setup_.rows, setup_.held_out_rows.get(), begin,
                                        begin + steps * spec.prompts_per_step()},
                     spec, *setup_.rewards, reporter_);
  // Datasets of answers often have a few rows without one, which are found before the weights load.
  return MethodOf(spec).samples ? absl::OkStatus() : validator_->AwaitIfFew();
}

absl::StatusOr<PromptLoader::Item> TrainingRows::Next() {
  ASSIGN_OR_RETURN(std::optional<PromptLoader::Item> item, loader_.Next());
  return *std::move(item);
}

}  // namespace cohort
