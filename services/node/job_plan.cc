#include "services/node/job_plan.h"

#include <algorithm>

#include "data/prompt_source.h"
#include "learner/leader/resolve.h"
#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<Plan> PlanJob(const v1::JobSpec& spec, const Card& card,
                             const Efficiency& efficiency) {
  constexpr int64_t kSampledRows = 256;
  ASSIGN_OR_RETURN(const ResolvedJob job, ResolveJob(spec, nullptr, /*gpu=*/true, {}));
  ASSIGN_OR_RETURN(const auto source,
                   PromptSource::Open(job.spec, PromptSource::Split::kTrain, job.model_folder, {}));
  Lengths lengths;
  int rows = 0;
  absl::Status last_bad_row;
  for (int64_t position = 0; position < std::min(source->size(), kSampledRows); ++position) {
    const absl::StatusOr<v1::Prompt> prompt = source->Peek(source->RowAt(position));
    if (!prompt.ok()) {
      last_bad_row = prompt.status();
      continue;
    }
    ++rows;
    lengths.prompt += prompt->token_ids_size();
    lengths.longest_prompt = std::max(lengths.longest_prompt, prompt->token_ids_size());
    for (const v1::PromptImage& image : prompt->images()) {
      const double cell = job.config.vision->patch_size * job.config.vision->merge_size;
      lengths.image += image.width() / cell * image.height() / cell;
    }
  }
  if (rows == 0) return last_bad_row;
  lengths.prompt /= rows;
  lengths.image /= rows;
  return Plan(job.config, job.spec, std::move(lengths), card, efficiency);
}

}  // namespace cohort
