#include "services/node/job_plan.h"

#include "data/row_sizes.h"
#include "learner/leader/resolve.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<CostModel> PlanJob(const v1::JobSpec& spec, const Card& card, Rows rows,
                                  const Efficiency& efficiency) {
  ASSIGN_OR_RETURN(const ResolvedJob job, ResolveJob(spec, nullptr, /*gpu=*/true, {}));
  v1::RowSizes sizes;
  for (const auto split : {PromptSource::Split::kTrain, PromptSource::Split::kEval}) {
    if (split == PromptSource::Split::kEval && (!spec.has_eval() || rows == Rows::kSample)) break;
    ASSIGN_OR_RETURN(const auto source, PromptSource::Open(job.spec, split, job.model_folder, {}));
    if (rows == Rows::kAll) {
      RETURN_IF_ERROR(CoverAllRows(*source, job.spec, {}, LogInfo<std::string>, sizes));
    } else {
      ASSIGN_OR_RETURN(const RowScan scan, ScanRows(*source, {.sample = kSampledRows}));
      CoverRows(scan, sizes);
    }
    // Without a good row, this says what is wrong with the first.
    if (sizes.mean_prompt() == 0) RETURN_IF_ERROR(source->Peek(source->RowAt(0)).status());
  }
  return CostModel(job.config, job.spec, sizes, card, efficiency, job.teacher);
}

absl::StatusOr<Decision> DecideForJob(const v1::JobSpec& spec, const Card& card, int gpus,
                                      bool only_colocated) {
  ASSIGN_OR_RETURN(const CostModel sampled, PlanJob(spec, card, Rows::kSample));
  ASSIGN_OR_RETURN(Decision decision, Choose(sampled, gpus, only_colocated));
  // A row that the sample missed would have to take all the rest to change the answer.
  if (decision.choice.least_bytes < card.memory_bytes / 4 * 3) return decision;
  ASSIGN_OR_RETURN(const CostModel exact, PlanJob(spec, card, Rows::kAll));
  return Choose(exact, gpus, only_colocated);
}

}  // namespace cohort
