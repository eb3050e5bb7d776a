#include "learner/batch/step_window.h"

#include <algorithm>
#include <ranges>

#include "learner/batch/reward_failures.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr int kMostGroupsAhead = 16'384;
constexpr int64_t kMostBytesAhead = 256 << 20;

// With room for the ids and log-probs that will come back.
int64_t BytesOf(const v1::Assignment& assignment) {
  const v1::Sampling& sampling = assignment.sampling();
  return static_cast<int64_t>(assignment.ByteSizeLong()) +
         int64_t{8} * sampling.samples() * sampling.max_tokens();
}

}  // namespace

int StepWindow::Room() const {
  const int ahead = size() - replaced_ - spec_.prompts_per_step();
  if (ahead > 0 && bytes_ / size() * ahead > kMostBytesAhead) return 0;
  const int64_t steps = std::min<int64_t>(spec_.max_staleness() + 1, steps_left_);
  return static_cast<int>(
             std::min<int64_t>(spec_.prompts_per_step() * (steps - 1), kMostGroupsAhead)) -
         ahead;
}

void StepWindow::Push(int64_t serial, std::shared_ptr<const v1::Assignment> assignment) {
  bytes_ += BytesOf(*assignment);
  rollouts_.push_back({serial, std::move(assignment)});
}

void StepWindow::Deliver(v1::Group group) {
  const auto id_of = [](const Rollout& rollout) { return rollout.assignment->id(); };
  const auto rollout = std::ranges::lower_bound(rollouts_, group.id(), {}, id_of);
  COHORT_CHECK(rollout != rollouts_.end() && id_of(*rollout) == group.id() && !rollout->arrived());
  rollout->rewards = TotalRewards(spec_, group);
  rollout->group = std::move(group);
  ++arrived_;
}

std::vector<uint64_t> StepWindow::TakeDue() {
  std::vector<uint64_t> ids;
  for (; due_ < std::min(spec_.prompts_per_step() + replaced_, size()); ++due_) {
    if (!rollouts_[due_].arrived()) ids.push_back(rollouts_[due_].assignment->id());
  }
  return ids;
}

absl::StatusOr<std::optional<StepWindow::Step>> StepWindow::TakeStep(
    std::vector<std::shared_ptr<const v1::Assignment>>& again) {
  const int limit =
      spec_.dynamic_sampling() ? spec_.dynamic_sampling_rounds() * spec_.prompts_per_step() : 0;
  const auto is_flat = [](const Rollout& rollout) { return IsFlat(rollout.rewards); };
  // Flat groups are replaced a round at a time, so that an on-policy run's batches are
  // reproducible.
  int count = 0;
  while (count != spec_.prompts_per_step() + replaced_) {
    count = spec_.prompts_per_step() + replaced_;
    const auto round = std::views::take(rollouts_, count);
    if (arrived_ < count || !std::ranges::all_of(round, &Rollout::arrived)) return std::nullopt;
    RewardFailures failures(spec_);
    for (const Rollout& rollout : round) failures.Add(rollout.group);
    if (const absl::Status status = failures.Check(); !status.ok()) {
      if (++failed_rounds_ == kRewardRounds) return status;
      for (Rollout& rollout : round) {
        if (!failures.IsLost(rollout.group)) continue;
        rollout.group.Clear();
        --arrived_;
        again.push_back(rollout.assignment);
      }
      return std::nullopt;
    }
    replaced_ = std::clamp<int>(std::ranges::count_if(round, is_flat), replaced_, limit);
  }

  Step step{.next_serial = rollouts_[count - 1].serial + 1};
  for (int left = count; left > 0; --left, rollouts_.pop_front()) {
    // A group that was sampled again may no longer be flat. The newest then make way instead.
    const int to_replace = replaced_ - static_cast<int>(step.replaced.size());
    const bool replace = to_replace == left || (to_replace > 0 && is_flat(rollouts_.front()));
    bytes_ -= BytesOf(*rollouts_.front().assignment);
    (replace ? step.replaced : step.rollouts).push_back(std::move(rollouts_.front()));
  }
  arrived_ -= count;
  replaced_ = failed_rounds_ = due_ = 0;
  --steps_left_;
  return step;
}

}  // namespace cohort
