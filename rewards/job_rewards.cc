// Turns a job's reward settings into the rewards that a Scorer runs.

#include "rewards/builtins/builtins.h"
#include "rewards/columns.h"
#include "rewards/remote/remote_reward.h"
#include "rewards/scorer.h"
#include "rewards/spec/reward_spec.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Built-ins compute, so more threads would only take cores from decoding.
constexpr int kBuiltinThreads = 2;

// Keeps the place of the reward that an environment or an agent gives.
class LeftToEpisodes : public Reward {
  absl::StatusOr<v1::RewardOutcome> Score(const RewardGroup& group) override {
    v1::RewardOutcome outcome;
    for (size_t i = 0; i < group.completions.size(); ++i) outcome.add_scores();
    return outcome;
  }
};

// Fills in the defaults of a job that may already hold its tokens.
absl::StatusOr<v1::JobSpec> Normalized(const v1::JobSpec& job) {
  v1::JobSpec result = job;
  for (v1::RewardSpec& reward : *result.mutable_rewards()) {
    reward.clear_token();
    reward.clear_tls_certificate();
  }
  RETURN_IF_ERROR(NormalizeRewards(result));
  for (int i = 0; i < job.rewards_size(); ++i) {
    const v1::RewardSpec& given = job.rewards(i);
    if (given.has_token()) result.mutable_rewards(i)->set_token(given.token());
    if (given.has_tls_certificate())
      result.mutable_rewards(i)->set_tls_certificate(given.tls_certificate());
  }
  return result;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Scorer>> Scorer::Create(const v1::JobSpec& job) {
  ASSIGN_OR_RETURN(const v1::JobSpec normal, Normalized(job));
  std::vector<Part> parts;
  for (const v1::RewardSpec& spec : normal.rewards()) {
    if (spec.has_python()) {
      return absl::InternalError("the Python reward " + spec.name() + " has not been started");
    }
    std::unique_ptr<Reward> reward;
    if (spec.has_builtin()) {
      ASSIGN_OR_RETURN(reward, MakeBuiltin(normal, spec));
    } else if (spec.has_episode()) {
      reward = std::make_unique<LeftToEpisodes>();
    } else {
      reward = std::make_unique<RemoteReward>(normal, spec);
    }
    const int threads = spec.has_max_concurrency() ? spec.max_concurrency() : kBuiltinThreads;
    parts.push_back({spec.name(), std::move(reward), threads});
  }
  return std::make_unique<Scorer>(std::move(parts));
}

absl::Status CheckRewardColumns(const v1::JobSpec& job, const v1::Prompt& prompt) {
  for (const v1::RewardSpec& spec : job.rewards()) {
    if (!spec.has_column()) continue;
    const absl::Status status = spec.has_builtin() ? CheckReference(spec, prompt)
                                                   : ReadColumn(prompt, spec.column()).status();
    if (!status.ok()) return WithContext(status, "reward " + spec.name());
  }
  return absl::OkStatus();
}

}  // namespace cohort
