#include "job/placement/choices.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "job/methods.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

// Below this an all-reduce goes over PCIe, and a model is split no further than it must be.
constexpr double kFastLink = 50e9;
// The cost of the shards' sums is the least certain part of a prediction, so they must gain this.
constexpr double kLeastGainOfShards = 1.1;

Choice Judge(const CostModel& plan, Split split) {
  Choice choice = {split, plan.Fits(split), plan.LeastBytes(split)};
  if (choice.fits.ok()) choice.time = plan.Predict(split);
  return choice;
}

void AddChoices(const CostModel& plan, int gpus, std::vector<Choice>& choices) {
  const int shards = ShardsOf(plan.job()), copies = gpus / shards;
  const bool samples = MethodOf(plan.job()).samples;
  if (shards == 1 && (copies == 1 || !samples)) choices.push_back(Judge(plan, {copies}));
  if (shards > 1 || Generates(plan.job()))
    choices.push_back(Judge(plan, {copies, 0, shards, /*colocated=*/true}));
  if (copies == 1 || !samples) return;
  Split best = {1, copies - 1, shards};
  for (int learners = 2; learners < copies; ++learners) {
    const Split split = {learners, copies - learners, shards};
    if (plan.Predict(split).step < plan.Predict(best).step) best = split;
  }
  choices.push_back(Judge(plan, best));
}

absl::Status NothingFits(const CostModel& plan, int gpus, const std::vector<Choice>& choices) {
  if (choices.empty()) {
    return InputError("tensor_parallel_size is ", ShardsOf(plan.job()), ", but the job has ",
                      Counted(gpus, "GPU"), ".");
  }
  const absl::Status& nearest = std::ranges::min_element(choices, {}, &Choice::least_bytes)->fits;
  for (int more = gpus + 1; more <= plan.card().gpus_per_node; ++more) {
    if (std::ranges::any_of(ListChoices(plan, more), &absl::Status::ok, &Choice::fits))
      return InputError(nearest.message(), " It would also fit on ", more, " GPUs.");
  }
  return nearest;
}

}  // namespace

std::vector<Choice> ListChoices(const CostModel& plan, int gpus) {
  std::vector<Choice> choices;
  if (plan.job().has_tensor_parallel_size()) {
    if (ShardsOf(plan.job()) <= gpus) AddChoices(plan, gpus, choices);
    return choices;
  }
  for (int shards = 1; shards <= std::min(gpus, plan.card().gpus_per_node); ++shards) {
    if (const auto split = plan.WithShards(shards)) AddChoices(*split, gpus, choices);
  }
  return choices;
}

absl::StatusOr<Decision> Choose(const CostModel& plan, int gpus, bool only_colocated) {
  std::vector<Choice> choices = ListChoices(plan, gpus);
  if (only_colocated && Generates(plan.job()))
    std::erase_if(choices, [](const Choice& choice) { return !choice.split.colocated; });
  const auto first = std::ranges::find_if(choices, &absl::Status::ok, &Choice::fits);
  if (first == choices.end()) return NothingFits(plan, gpus, choices);

  const int needed = first->split.shards;
  std::vector<Choice> fitting;
  std::ranges::copy_if(choices, std::back_inserter(fitting), [&](const Choice& choice) {
    return choice.fits.ok() &&
           (choice.split.shards == needed || plan.card().node_bandwidth >= kFastLink);
  });
  std::ranges::stable_sort(fitting, {}, [&](const Choice& choice) {
    return choice.time.step * (choice.split.shards > needed ? kLeastGainOfShards : 1);
  });
  Decision decision = {fitting[0]};
  decision.reason = absl::StrFormat("%s: a step is predicted to take %.3g s",
                                    Describe(fitting[0].split), fitting[0].time.step);
  if (fitting.size() > 1) {
    absl::StrAppendFormat(&decision.reason, ", against %.3g s for %s", fitting[1].time.step,
                          Describe(fitting[1].split));
  }
  if (needed > choices[0].split.shards) {
    absl::StrAppend(&decision.reason, ". Unsplit, a GPU would need ",
                    HumanBytes(choices[0].least_bytes));
  }
  return decision;
}

std::string Describe(Split split) {
  return absl::StrCat(Counted(split.learners, split.colocated ? "colocated learner" : "learner"),
                      split.workers > 0 ? " and " + Counted(split.workers, "worker") : "",
                      split.shards > 1 ? absl::StrCat(", split ", split.shards, " ways") : "");
}

}  // namespace cohort
