#include "rewards/spec/episode_spec.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "rewards/spec/reward_spec.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Each setting has the rules of a reward's of that name.
template <typename Spec>
absl::Status NormalizeLimits(Spec& spec, v1::RewardSpec as_reward, double default_timeout) {
  as_reward.set_timeout_seconds(spec.has_timeout_seconds() ? spec.timeout_seconds()
                                                           : default_timeout);
  if (spec.has_processes() || as_reward.has_python())
    as_reward.set_processes(spec.has_processes() ? spec.processes() : 4);
  RETURN_IF_ERROR(NormalizeReward(as_reward, /*max_completion_length=*/1));
  spec.set_timeout_seconds(as_reward.timeout_seconds());
  if (as_reward.has_processes()) spec.set_processes(as_reward.processes());
  return absl::OkStatus();
}

v1::RewardSpec PythonReward(const std::string& target) {
  v1::RewardSpec reward;
  reward.set_python(target);
  return reward;
}

absl::Status NormalizeEnvironment(v1::JobSpec& job) {
  v1::EnvironmentSpec& environment = *job.mutable_environment();
  if (!HasOpenPrompts(job) && job.tools().empty()) return InputError("give python or grpc.");
  if (environment.has_grpc() &&
      (!job.tools().empty() || absl::StrContains(environment.grpc(), ',')))
    return InputError(
        "grpc takes one address, and no tools beside it, since the server names its own.");
  const int group = std::max(job.num_generations(), job.eval().num_generations());
  if (environment.has_max_concurrency() && environment.max_concurrency() < std::max(group, 1)) {
    return InputError("max_concurrency must be at least num_generations, ", group,
                      ", since a group's episodes run together.");
  }
  v1::RewardSpec as_reward = ServerOf(environment);
  if (!environment.has_grpc())
    as_reward.set_python(environment.has_python() ? environment.python() : job.tools(0));
  return NormalizeLimits(environment, std::move(as_reward), /*default_timeout=*/60);
}

}  // namespace

v1::RewardSpec ServerOf(const v1::EnvironmentSpec& environment) {
  v1::RewardSpec server;
  server.set_grpc(environment.grpc());
  if (environment.has_tls()) server.set_tls(environment.tls());
  if (environment.has_token_env()) server.set_token_env(environment.token_env());
  if (environment.has_token()) server.set_token(environment.token());
  if (environment.has_tls_certificate()) server.set_tls_certificate(environment.tls_certificate());
  return server;
}

absl::Status NormalizeEpisodes(v1::JobSpec& job) {
  if (job.has_tool_schemas())
    return InputError("tool_schemas is Cohort's own. Use tools or environment.");
  if (job.has_agent() && (job.has_environment() || !job.tools().empty())) {
    return InputError(
        "agent cannot go with tools or environment. An agent names its own tools in its requests.");
  }
  for (int index = 0; index < job.tools_size(); ++index) {
    v1::RewardSpec as_reward = PythonReward(job.tools(index));
    RETURN_IF_ERROR(WithContext(NormalizeReward(as_reward, 1), absl::StrCat("tools[", index, "]")));
  }
  if (job.has_environment() || !job.tools().empty())
    RETURN_IF_ERROR(WithContext(NormalizeEnvironment(job), "environment"));
  if (job.has_agent()) {
    RETURN_IF_ERROR(
        WithContext(NormalizeLimits(*job.mutable_agent(), PythonReward(job.agent().python()),
                                    /*default_timeout=*/300),
                    "agent"));
  }
  const auto own = std::ranges::count_if(job.rewards(), &v1::RewardSpec::has_episode);
  if (own > (HasOpenPrompts(job) ? 1 : 0))
    return InputError(
        "rewards may have one item with `episode`, and only beside an environment or an agent.");
  if (own == 0 && HasOpenPrompts(job) && job.method() != "sft")
    job.add_rewards()->set_episode(true);
  if (!HasEpisodes(job)) {
    return job.has_max_tool_calling_iterations()
               ? InputError("max_tool_calling_iterations needs tools, environment or agent.")
               : absl::OkStatus();
  }
  if (!job.has_max_tool_calling_iterations()) job.set_max_tool_calling_iterations(20);
  return absl::OkStatus();
}

}  // namespace cohort
