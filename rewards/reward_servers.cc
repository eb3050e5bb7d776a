#include "rewards/reward_servers.h"

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/synchronization/notification.h"
#include "rewards/columns.h"
#include "rewards/remote/environment.h"
#include "rewards/remote/python_server.h"
#include "rewards/remote/remote_reward.h"
#include "rewards/spec/episode_spec.h"
#include "rewards/spec/reward_spec.h"
#include "runtime/base/hash.h"
#include "runtime/base/host.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

std::string Bracketed(const std::string& host) {
  return absl::StrContains(host, ':') && !host.starts_with('[') ? "[" + host + "]" : host;
}

bool IsLoopback(const std::string& host) {
  return host.starts_with("127.") || host == "localhost" || host == "[::1]";
}

template <typename Spec>
absl::Status ReadToken(Spec& reward) {
  std::string token = EnvironmentVariable({reward.token_env().c_str()});
  absl::StripAsciiWhitespace(&token);
  if (token.empty() || !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return InputError("the environment variable ", reward.token_env(),
                      " must hold the server's token, in ASCII without spaces.");
  }
  reward.set_token(token);
  return absl::OkStatus();
}

absl::Status Probe(const v1::JobSpec& job, const v1::RewardSpec& spec,
                   const std::function<bool()>& cancelled) {
  RemoteReward reward(job, spec);
  absl::Status status;
  absl::Notification finished;
  std::jthread thread([&] {
    status = reward.Probe();
    finished.Notify();
  });
  while (!finished.WaitForNotificationWithTimeout(absl::Milliseconds(50))) {
    if (!cancelled()) continue;
    reward.Cancel();
    return absl::CancelledError("stopped");
  }
  return status;
}

// The server itself holds each call of the function to the user's limit. The deadline of the gRPC
// call must leave it time to try the group, then each sample, and to replace processes.
double WithTimeToRecover(const v1::JobSpec& job, double seconds) {
  const int samples = std::max(job.num_generations(), job.eval().num_generations());
  return std::min(seconds * (samples + 2) + 120, 86400.0);
}

// The server's limit on importing the user's code in a new process.
constexpr double kLoadSeconds = 600;

}  // namespace

// Where the Python servers listen, and how the workers reach them.
struct RewardServers::Place {
  absl::StatusOr<std::unique_ptr<PythonServer>> Start(const PythonServer::Code& code,
                                                      const std::string& token) const {
    return PythonServer::Start(code, {python, listen_host, token, tls});
  }

  template <typename Spec>
  void Point(Spec& spec, int port) const {
    spec.set_grpc(absl::StrCat(host, ":", port));
    if (tls.certificate.empty()) return;
    spec.set_tls(true);
    spec.set_tls_certificate(tls.certificate);
  }

  std::string python, host, listen_host;
  Certificate tls;
};

RewardServers::RewardServers() = default;
RewardServers::~RewardServers() = default;

absl::Status RewardServers::StartEpisodes(const Place& place,
                                          const std::function<bool()>& cancelled) {
  const std::string token = RandomHex(32);
  Json named = {{"tools", std::vector(spec_.tools().begin(), spec_.tools().end())},
                {"environment", spec_.environment().python()},
                {"agent", spec_.agent().python()},
                {"rewards", Json::array()}};
  for (v1::RewardSpec& reward : *spec_.mutable_rewards()) {
    if (!reward.has_python() || !spec_.environment().has_python()) continue;
    reward.set_token(token);
    named["rewards"].push_back({{"name", reward.name()},
                                {"python", reward.python()},
                                {"timeout_seconds", reward.timeout_seconds()}});
  }
  v1::EnvironmentSpec& environment = *spec_.mutable_environment();
  // As in TRL, there are only as many environments as one step needs. Each may hold a session.
  if (environment.has_python() && !environment.has_max_concurrency()) {
    environment.set_max_concurrency(std::max(
        {spec_.prompts_per_step() * spec_.num_generations(), spec_.eval().num_generations(), 1}));
  }
  const double timeout =
      spec_.has_agent() ? spec_.agent().timeout_seconds() : environment.timeout_seconds();
  const int processes = spec_.has_agent() ? spec_.agent().processes() : environment.processes();
  ASSIGN_OR_RETURN(python_servers_.emplace_back(),
                   place.Start({DumpJson(named), processes, timeout, /*episodes=*/true}, token));
  ASSIGN_OR_RETURN(PythonServer::Function function, python_servers_.back()->Await(cancelled));
  place.Point(environment, function.port);
  environment.set_token(token);
  environment.set_timeout_seconds(WithTimeToRecover(spec_, timeout) + kLoadSeconds);
  functions_.merge(function.rewards);
  functions_[""] = std::move(function);
  return absl::OkStatus();
}

absl::Status RewardServers::DescribeEnvironment(const std::function<bool()>& cancelled) {
  v1::EnvironmentSpec& environment = *spec_.mutable_environment();
  if (environment.has_token_env()) RETURN_IF_ERROR(ReadToken(environment));
  ASSIGN_OR_RETURN(const v1::DescribeResponse described,
                   Environment(environment).Describe(cancelled));
  const Json tools =
      ParseJson(described.tools_json().empty() ? "[]" : described.tools_json()).value_or(Json());
  if (!tools.is_array() || !std::ranges::all_of(tools, &Json::is_object))
    return InputError("its tools_json is no JSON array of schemas");
  if (!tools.empty()) spec_.set_tool_schemas(DumpJson(tools));
  if (!described.has_reward() && !spec_.has_teacher() && spec_.rewards_size() == 1 &&
      spec_.rewards(0).has_episode())
    return InputError("it gives no reward, and the job has no other. Add get_reward, or rewards.");
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<RewardServers>> RewardServers::Start(const v1::JobSpec& job,
                                                                    const Options& options) {
  std::unique_ptr<RewardServers> servers(new RewardServers());
  v1::JobSpec& spec = servers->spec_ = job;
  RETURN_IF_ERROR(NormalizeRewards(spec));
  Place place = {ChoosePython(options.python), Bracketed(options.advertise_host)};
  place.listen_host = options.listen_host.empty() ? place.host : Bracketed(options.listen_host);
  if (!IsLoopback(place.listen_host)) {
    ASSIGN_OR_RETURN(place.tls, MakeCertificate());
  }

  std::map<std::string, PythonServer*> loading;
  for (v1::RewardSpec& reward : *spec.mutable_rewards()) {
    if (!reward.has_python() || job.environment().has_python()) continue;
    reward.set_token(RandomHex(32));
    auto server = place.Start({reward.python(), reward.processes(), reward.timeout_seconds()},
                              reward.token());
    if (!server.ok()) return WithContext(server.status(), "reward " + reward.name());
    loading[reward.name()] = servers->python_servers_.emplace_back(*std::move(server)).get();
  }
  if (HasEpisodes(job)) {
    if (!job.environment().has_grpc())
      RETURN_IF_ERROR(servers->StartEpisodes(place, options.cancelled));
    RETURN_IF_ERROR(WithContext(servers->DescribeEnvironment(options.cancelled), "environment"));
  }

  const auto make_ready = [&](v1::RewardSpec& reward) -> absl::Status {
    if (reward.has_builtin() || reward.has_episode()) return absl::OkStatus();
    if (reward.has_token_env()) RETURN_IF_ERROR(ReadToken(reward));
    if (!reward.has_python()) return Probe(spec, reward, options.cancelled);
    PythonServer::Function& function = servers->functions_[reward.name()];
    if (loading.contains(reward.name())) {
      ASSIGN_OR_RETURN(function, loading[reward.name()]->Await(options.cancelled));
    }
    place.Point(reward, function.port);
    reward.set_timeout_seconds(WithTimeToRecover(spec, reward.timeout_seconds()));
    reward.set_max_retries(1);
    // One call more than the pool runs, so that no process waits for a request to arrive.
    reward.set_max_concurrency(reward.processes() + 1);
    reward.clear_processes();
    if (function.takes_images) reward.set_send_images(true);
    return absl::OkStatus();
  };
  for (v1::RewardSpec& reward : *spec.mutable_rewards()) {
    if (const absl::Status status = make_ready(reward); !status.ok()) {
      return WithContext(status, "reward " + reward.name());
    }
  }
  return servers;
}

absl::Status RewardServers::CheckRow(const v1::Prompt& prompt) const {
  for (const auto& [name, function] : functions_) {
    if (function.needs_images && prompt.images().empty()) {
      return InputError("reward ", name, ": the function needs an image, but the row has none");
    }
    for (const std::vector<std::string>& choices : function.needs) {
      const auto present = [&](const std::string& path) { return FindColumn(prompt, path).ok(); };
      if (std::ranges::any_of(choices, present)) continue;
      return InputError("reward ", name, ": the function needs ", choices.front(),
                        ", but the row has no such column");
    }
  }
  return CheckRewardColumns(spec_, prompt);
}

std::map<std::string, uint64_t> RewardServers::CodeChecksums() const {
  std::map<std::string, uint64_t> checksums;
  for (const auto& [name, function] : functions_) checksums[name] = function.code_checksum;
  return checksums;
}

}  // namespace cohort
