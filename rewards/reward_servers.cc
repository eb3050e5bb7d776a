#include "rewards/reward_servers.h"

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/synchronization/notification.h"
#include "rewards/columns.h"
#include "rewards/remote/python_server.h"
#include "rewards/remote/remote_reward.h"
#include "rewards/spec/reward_spec.h"
#include "runtime/base/hash.h"
#include "runtime/base/host.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

std::string ChoosePython(const std::string& given) {
  return given.empty() ? EnvironmentVariable({"COHORT_PYTHON"}, "python3") : given;
}

std::string Bracketed(const std::string& host) {
  return absl::StrContains(host, ':') && !host.starts_with('[') ? "[" + host + "]" : host;
}

bool IsLoopback(const std::string& host) {
  return host.starts_with("127.") || host == "localhost" || host == "[::1]";
}

absl::Status ReadToken(v1::RewardSpec& reward) {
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
void PointAtServer(const v1::JobSpec& job, const std::string& address, v1::RewardSpec& reward) {
  const int samples = std::max(job.num_generations(), job.eval().num_generations());
  reward.set_grpc(address);
  reward.set_timeout_seconds(std::min(reward.timeout_seconds() * (samples + 2) + 120, 86400.0));
  reward.set_max_retries(1);
  // One call more than the pool runs, so that no process waits for a request to arrive.
  reward.set_max_concurrency(reward.processes() + 1);
  reward.clear_processes();
}

}  // namespace

RewardServers::RewardServers() = default;
RewardServers::~RewardServers() = default;

absl::StatusOr<std::unique_ptr<RewardServers>> RewardServers::Start(const v1::JobSpec& job,
                                                                    const Options& options) {
  std::unique_ptr<RewardServers> servers(new RewardServers());
  v1::JobSpec& spec = servers->spec_ = job;
  RETURN_IF_ERROR(NormalizeRewards(spec));
  const std::string host = Bracketed(options.advertise_host);
  const std::string listen_host =
      options.listen_host.empty() ? host : Bracketed(options.listen_host);
  Certificate tls;
  if (!IsLoopback(listen_host)) {
    ASSIGN_OR_RETURN(tls, MakeCertificate());
  }

  for (v1::RewardSpec& reward : *spec.mutable_rewards()) {
    if (!reward.has_python()) continue;
    reward.set_token(RandomHex(32));
    auto server = PythonServer::Start(reward, {.python = ChoosePython(options.python),
                                               .listen_host = listen_host,
                                               .token = reward.token(),
                                               .tls = tls});
    if (!server.ok()) return WithContext(server.status(), "reward " + reward.name());
    servers->python_servers_.push_back(*std::move(server));
  }

  auto next_server = servers->python_servers_.begin();
  const auto make_ready = [&](v1::RewardSpec& reward) -> absl::Status {
    if (reward.has_builtin()) return absl::OkStatus();
    if (reward.has_token_env()) RETURN_IF_ERROR(ReadToken(reward));
    if (!reward.has_python()) return Probe(spec, reward, options.cancelled);
    PythonServer::Function& function = servers->functions_[reward.name()];
    ASSIGN_OR_RETURN(function, (*next_server++)->Await(options.cancelled));
    PointAtServer(spec, absl::StrCat(host, ":", function.port), reward);
    if (function.takes_images) reward.set_send_images(true);
    if (tls.certificate.empty()) return absl::OkStatus();
    reward.set_tls(true);
    reward.set_tls_certificate(tls.certificate);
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
