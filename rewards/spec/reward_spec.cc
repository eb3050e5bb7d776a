#include "rewards/spec/reward_spec.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "cohort/v1/job.pb.h"
#include "rewards/builtins/builtins.h"
#include "rewards/spec/pattern.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr absl::string_view kTokenPrefix = "COHORT_REWARD_TOKEN";

bool ComparesWithColumn(const v1::RewardSpec& reward) {
  return reward.has_builtin() && FindBuiltin(reward.builtin())->make_grader != nullptr;
}

// Names become parts of metric keys such as rewards/NAME/mean.
bool IsNameCharacter(char c) { return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.'; }

// A setting that would do nothing is more likely a mistake than a harmless extra.
absl::Status RefuseUnusedSettings(const v1::RewardSpec& reward) {
  const bool compares = ComparesWithColumn(reward);
  const bool remote = reward.has_grpc() || reward.has_http();
  const bool called = remote || reward.has_python();
  const struct {
    const char* name;
    bool given;
    bool used;
  } settings[] = {
      {"column", reward.has_column(), compares || reward.has_http()},
      {"pattern", reward.has_pattern(), compares || reward.builtin() == "regex"},
      {"soft_punish_cache", reward.has_soft_punish_cache(), reward.builtin() == "length_penalty"},
      {"timeout_seconds", reward.has_timeout_seconds(), called},
      {"max_retries", reward.has_max_retries(), remote},
      {"max_concurrency", reward.has_max_concurrency(), remote},
      {"processes", reward.has_processes(), reward.has_python()},
      {"send_images", reward.has_send_images(), reward.has_python() || reward.has_grpc()},
      {"tls", reward.has_tls(), reward.has_grpc()},
      {"token_env", reward.has_token_env(), remote},
  };
  const std::string kind = reward.has_builtin()  ? "the built-in " + reward.builtin()
                           : reward.has_python() ? "a python reward"
                           : reward.has_grpc()   ? "a grpc reward"
                           : reward.has_http()   ? "an http reward"
                                                 : "the episode's own reward";
  for (const auto& setting : settings) {
    if (setting.given && !setting.used) {
      return InputError(setting.name, " means nothing to ", kind, ". Remove it.");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckRange(absl::string_view name, double value, double least, double most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return InputError(name, " is ", value, " but must be from ", least, " to ", most, ".");
}

absl::Status NormalizeBuiltin(v1::RewardSpec& reward, int max_completion_length) {
  const std::string& name = reward.builtin();
  if (ComparesWithColumn(reward) && !reward.has_column()) reward.set_column("answer");
  if (reward.has_pattern()) RETURN_IF_ERROR(Pattern::Compile(reward.pattern()).status());
  if (name == "regex" && reward.pattern().empty()) {
    return InputError("the built-in regex needs a pattern.");
  }
  if (name == "length_penalty") {
    if (!reward.has_soft_punish_cache()) {
      reward.set_soft_punish_cache(std::max(1, max_completion_length / 5));
    }
    return CheckRange("soft_punish_cache", reward.soft_punish_cache(), 1, max_completion_length);
  }
  return absl::OkStatus();
}

absl::Status NormalizePython(v1::RewardSpec& reward) {
  const PythonTarget target = PythonTarget::Parse(reward.python());
  if (target.source.empty() || target.function.empty() ||
      (!target.is_file() && absl::StrContains(target.source, '/'))) {
    return InputError("python is \"", reward.python(),
                      "\" but must be file.py:function or package.module:function.");
  }
  if (!reward.has_processes()) reward.set_processes(8);
  return CheckRange("processes", reward.processes(), 1, 256);
}

bool IsHostAndPort(absl::string_view address) {
  const size_t colon = address.rfind(':');
  int port = 0;
  return colon != 0 && colon != absl::string_view::npos && !absl::StrContains(address, '/') &&
         absl::SimpleAtoi(address.substr(colon + 1), &port) && port > 0 && port < 65536;
}

absl::Status CheckUrl(absl::string_view url) {
  absl::string_view rest = url;
  const bool http = absl::ConsumePrefix(&rest, "http://") || absl::ConsumePrefix(&rest, "https://");
  const absl::string_view host = rest.substr(0, rest.find('/'));
  if (absl::StrContains(host, '@')) {
    return InputError("the URL holds a password, which would be saved and logged. Use token_env.");
  }
  if (!http || host.empty() || url.find_first_of(" \t\r\n") != absl::string_view::npos) {
    return InputError("\"", url, "\" is no URL such as http://127.0.0.1:5000/get_reward.");
  }
  return absl::OkStatus();
}

absl::Status NormalizeRemote(v1::RewardSpec& reward) {
  std::string& list = reward.has_grpc() ? *reward.mutable_grpc() : *reward.mutable_http();
  std::vector<std::string> addresses = absl::StrSplit(list, ',');
  for (std::string& address : addresses) {
    absl::StripAsciiWhitespace(&address);
    if (reward.has_http()) {
      RETURN_IF_ERROR(CheckUrl(address));
    } else if (!IsHostAndPort(address)) {
      return InputError("\"", address, "\" is no HOST:PORT such as 127.0.0.1:7100.");
    }
  }
  list = absl::StrJoin(addresses, ",");
  if (reward.has_token_env() && !absl::StartsWith(reward.token_env(), kTokenPrefix)) {
    return InputError("token_env must name a variable that starts with ", kTokenPrefix, ".");
  }
  if (!reward.has_max_retries()) reward.set_max_retries(4);
  if (!reward.has_max_concurrency()) reward.set_max_concurrency(16);
  RETURN_IF_ERROR(CheckRange("max_retries", reward.max_retries(), 0, 100));
  return CheckRange("max_concurrency", reward.max_concurrency(), 1, 1024);
}

std::string DefaultName(const v1::JobSpec& job, const v1::RewardSpec& reward) {
  if (reward.has_builtin()) return reward.builtin();
  if (reward.has_grpc() || reward.has_http()) return reward.has_grpc() ? "grpc" : "http";
  const std::string& target = reward.has_python() ? reward.python()
                              : job.has_agent()   ? job.agent().python()
                                                  : job.environment().python();
  if (target.empty()) return "environment";
  std::string name = PythonTarget::Parse(target).function;
  std::ranges::replace_if(name, [](char c) { return !IsNameCharacter(c); }, '_');
  return name;
}

}  // namespace

absl::Status NormalizeReward(v1::RewardSpec& reward, int max_completion_length) {
  if (reward.source_case() == v1::RewardSpec::SOURCE_NOT_SET) {
    return InputError("give one of builtin, python, grpc and http.");
  }
  if (reward.has_builtin()) absl::AsciiStrToLower(reward.mutable_builtin());
  if (reward.has_builtin() && FindBuiltin(reward.builtin()) == nullptr) {
    const auto name = [](std::string* out, const BuiltinType& type) {
      absl::StrAppend(out, type.name);
    };
    return InputError("there is no built-in \"", reward.builtin(), "\". Choose from ",
                      absl::StrJoin(BuiltinTypes(), ", ", name), ".");
  }
  if (reward.has_token()) {
    return InputError("a token in the job would be saved with it. Use token_env.");
  }
  if (reward.has_tls_certificate())
    return InputError("tls_certificate is Cohort's own. Use tls: true.");
  RETURN_IF_ERROR(RefuseUnusedSettings(reward));
  if (reward.has_name() &&
      (reward.name().empty() || !std::ranges::all_of(reward.name(), IsNameCharacter))) {
    return InputError("name must be made of letters, digits, '_', '-' and '.'.");
  }
  if (reward.has_column() && reward.column().empty()) return InputError("column is empty.");
  if (!reward.has_weight()) reward.set_weight(1);
  if (!std::isfinite(reward.weight())) return InputError("weight must be a finite number.");
  if (reward.has_builtin()) return NormalizeBuiltin(reward, max_completion_length);
  if (reward.has_episode())
    return reward.episode()
               ? absl::OkStatus()
               : InputError(
                     "episode must be true. To leave that reward out, give it a weight of 0.");

  if (!reward.has_timeout_seconds()) reward.set_timeout_seconds(60);
  RETURN_IF_ERROR(CheckRange("timeout_seconds", reward.timeout_seconds(), 0.001, 86400));
  return reward.has_python() ? NormalizePython(reward) : NormalizeRemote(reward);
}

PythonTarget PythonTarget::Parse(absl::string_view text) {
  const size_t colon = text.rfind(':');
  if (colon == absl::string_view::npos) return {.source = std::string(text)};
  return {std::string(text.substr(0, colon)), std::string(text.substr(colon + 1))};
}

absl::Status NormalizeRewards(v1::JobSpec& job) {
  std::set<std::string> names;
  for (int i = 0; i < job.rewards_size(); ++i) {
    v1::RewardSpec& reward = *job.mutable_rewards(i);
    absl::Status status = NormalizeReward(reward, job.max_completion_length());
    if (status.ok() && reward.has_name() && !names.insert(reward.name()).second) {
      status = InputError("another reward is named ", reward.name(), " too.");
    }
    if (!status.ok()) return WithContext(status, absl::StrCat("rewards[", i, "]"));
  }
  for (v1::RewardSpec& reward : *job.mutable_rewards()) {
    if (reward.has_name()) continue;
    const std::string stem = DefaultName(job, reward);
    reward.set_name(stem);
    for (int n = 2; !names.insert(reward.name()).second; ++n) {
      reward.set_name(absl::StrCat(stem, "_", n));
    }
  }
  return absl::OkStatus();
}

}  // namespace cohort
