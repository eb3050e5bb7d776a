#include "learner/batch/well_formed.h"

#include <algorithm>
#include <array>

namespace cohort {
namespace {

template <typename Indexes>
bool AllBelow(const Indexes& indexes, int end) {
  return std::ranges::all_of(indexes, [&](int index) { return index >= 0 && index < end; });
}

}  // namespace

bool IsWellFormed(const v1::Group& group, const v1::Sampling& sampling, int rewards,
                  int vocabulary) {
  const auto sound = [&](const v1::Sample& sample) {
    const int length = sample.token_ids_size();
    if (sample.logprobs_size() != length || !AllBelow(sample.token_ids(), vocabulary)) return false;
    if (!group.has_shared())
      return length > 0 && length <= sampling.max_tokens() && !sample.has_episode();
    int targets = 0;
    for (const v1::Episode::Branch& branch : sample.episode().branches()) {
      const auto& ids = branch.path().token_ids();
      if (group.shared().token_ids().empty() || branch.targets().empty() ||
          !AllBelow(ids, vocabulary) || !AllBelow(branch.targets(), ids.size()) ||
          !AllBelow(std::array{branch.prompt_length()}, branch.targets(0) + 1))
        return false;
      targets += branch.targets_size();
    }
    return sample.has_episode() && targets == length &&
           sample.episode().policy_versions_size() == length;
  };
  const auto whole = [&](const v1::RewardOutcome& outcome) {
    return outcome.scores_size() == sampling.samples();
  };
  return group.samples_size() == sampling.samples() && group.rewards_size() == rewards &&
         std::ranges::all_of(group.samples(), sound) && std::ranges::all_of(group.rewards(), whole);
}

}  // namespace cohort
