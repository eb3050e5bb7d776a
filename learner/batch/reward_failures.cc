#include "learner/batch/reward_failures.h"

#include <algorithm>

#include "runtime/base/status.h"

namespace cohort {

void RewardFailures::Add(const v1::Group& group) {
  completions_ += group.samples_size();
  const int64_t episodes = std::ranges::count_if(group.samples(), [](const v1::Sample& sample) {
    return sample.episode().end() == v1::Episode::FAILURE;
  });
  episodes_.failed += episodes;
  for (int reward = 0; reward < group.rewards_size(); ++reward) {
    const v1::RewardOutcome& outcome = group.rewards(reward);
    Count& count = counts_[reward];
    count.failed += std::ranges::count_if(outcome.scores(), &v1::RewardScore::failed) - episodes;
    if (IsLost(group, reward)) count.lost += group.samples_size();
    if (outcome.down()) count.down += group.samples_size();
    if (!outcome.error().empty()) count.last_error = outcome.error();
    if (episodes > 0) episodes_.last_error = outcome.error();
  }
}

bool RewardFailures::IsLost(const v1::Group& group, int reward) const {
  const int64_t unplayed = std::ranges::count_if(group.samples(), [](const v1::Sample& sample) {
    return sample.episode().end() == v1::Episode::FAILURE && sample.episode().turns() == 0;
  });
  return spec_.rewards(reward).weight() != 0 &&
         (2 * unplayed > group.samples_size() ||
          std::ranges::all_of(group.rewards(reward).scores(), &v1::RewardScore::failed));
}

bool RewardFailures::IsLost(const v1::Group& group) const {
  for (int reward = 0; reward < group.rewards_size(); ++reward) {
    if (IsLost(group, reward)) return true;
  }
  return false;
}

absl::Status RewardFailures::Check() const {
  for (int reward = 0; reward < spec_.rewards_size(); ++reward) {
    const Count& count = counts_[reward];
    if (2 * count.lost <= completions_) continue;
    if (episodes_.failed > count.failed) {
      return Fault("episodes keep failing, ", episodes_.failed, " of ", completions_,
                   ". The last error: ", episodes_.last_error);
    }
    return Fault("the reward ", spec_.rewards(reward).name(), " keeps failing, on ", count.failed,
                 " of ", completions_, " completions. Its last error: ", count.last_error);
  }
  return absl::OkStatus();
}

std::vector<std::string> RewardFailures::Warnings(const std::string& where) const {
  std::vector<std::string> warnings;
  if (episodes_.failed > 0) {
    warnings.push_back(absl::StrCat("in ", where, ", ", episodes_.failed, " of ", completions_,
                                    " episodes failed. The last error: ", episodes_.last_error));
  }
  for (int reward = 0; reward < spec_.rewards_size(); ++reward) {
    const Count& count = counts_[reward];
    if (count.failed == 0) continue;
    warnings.push_back(absl::StrCat(
        "in ", where, ", the reward ", spec_.rewards(reward).name(), " failed on ", count.failed,
        " of ", completions_, " completions",
        count.down > 0 ? absl::StrCat(", and was down for ", count.down, " of those") : "",
        ". Its last error: ", count.last_error));
  }
  return warnings;
}

}  // namespace cohort
