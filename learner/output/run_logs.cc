#include "learner/output/run_logs.h"

#include <fcntl.h>

#include <charconv>
#include <cmath>

#include "absl/strings/str_join.h"
#include "learner/batch/episode_stats.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// The shortest text that reads back to the same value. JSON has no NaN or infinity.
template <typename Real>
std::string Number(Real value) {
  if (!std::isfinite(value)) return "null";
  char text[32];
  return {text, std::to_chars(text, std::end(text), value).ptr};
}

std::string MetricsLine(int step, Metrics metrics) {
  std::string line = absl::StrCat("{\"step\": ", step);
  const auto add = [&](const std::string& name, double value) {
    absl::StrAppend(&line, ", ", DumpJson(name), ": ", Number(value));
  };
  for (const char* name : {"reward", "loss", "grad_norm", "logprob_gap", "step_time"}) {
    if (const auto first = metrics.extract(name)) add(name, first.mapped());
  }
  for (const auto& [name, value] : metrics) add(name, value);
  return line + "}\n";
}

std::string Floats(const auto& values) {
  return absl::StrJoin(values, ",", [](std::string* out, float value) { *out += Number(value); });
}

std::string TokenFields(const auto& prompt, const auto& completion, const auto& logprobs) {
  return absl::StrCat(", \"prompt_ids\": [", absl::StrJoin(prompt, ","), "], \"completion_ids\": [",
                      absl::StrJoin(completion, ","), "], \"logprobs\": [", Floats(logprobs), "]");
}

std::string EpisodeFields(const v1::Episode& episode) {
  return absl::StrCat(", \"ended\": \"", EndName(episode.end()), "\", \"messages\": ",
                      DumpJson(ParseJson(episode.messages_json()).value_or(Json())));
}

// What sets each of an episode's lines apart. One that sampled nothing still has a line.
std::vector<std::string> BranchFields(const v1::Prompt& shared, const v1::Sample& sample) {
  const v1::Episode& episode = sample.episode();
  std::vector<std::string> lines;
  int next = 0;
  for (int index = 0; index < std::max(episode.branches_size(), 1); ++index) {
    const auto& branch = episode.branches().empty() ? v1::Episode::Branch::default_instance()
                                                    : episode.branches(index);
    const auto& ids = branch.path().token_ids();
    std::vector<int32_t> prompt(shared.token_ids().begin(), shared.token_ids().end());
    prompt.insert(prompt.end(), ids.begin(), ids.begin() + branch.prompt_length());
    const std::vector<int32_t> completion(ids.begin() + branch.prompt_length(), ids.end());
    std::vector<float> logprobs(completion.size());
    std::vector<int> mask(completion.size()), versions(completion.size(), -1);
    for (const int target : branch.targets()) {
      const int place = target - branch.prompt_length();
      mask.at(place) = 1;
      versions[place] = episode.policy_versions(next);
      logprobs[place] = sample.logprobs(next++);
    }
    lines.push_back(absl::StrCat(", \"branch\": ", index, EpisodeFields(episode),
                                 TokenFields(prompt, completion, logprobs),
                                 ", \"completion_mask\": [", absl::StrJoin(mask, ","),
                                 "], \"policy_versions\": [", absl::StrJoin(versions, ","), "]"));
  }
  return lines;
}

}  // namespace

absl::StatusOr<RunLogs> RunLogs::Open(const fs::path& folder, Ownership& ownership,
                                      const v1::CheckpointState& state) {
  RunLogs logs(folder, ownership);
  for (const char* name : {kMetricsLog, kEvaluationsLog, kCompletionsLog, kHeldOutCompletionsLog}) {
    if (!ownership.Owns(name)) continue;
    ASSIGN_OR_RETURN(File* const file, logs.Log(name));
    ASSIGN_OR_RETURN(const int64_t size, file->Size());
    const int64_t kept = state.log_bytes().contains(name) ? state.log_bytes().at(name) : 0;
    if (size > kept) RETURN_IF_ERROR(file->Truncate(kept));
  }
  return logs;
}

absl::StatusOr<File*> RunLogs::Log(const std::string& name) {
  RETURN_IF_ERROR(ownership_->Claim(name));
  if (!files_.contains(name)) {
    const bool has_rows = name == kCompletionsLog || name == kHeldOutCompletionsLog;
    ASSIGN_OR_RETURN(File file,
                     File::Open(folder_ / name, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW,
                                has_rows ? 0600 : 0666));
    files_.emplace(name, std::move(file));
  }
  return &files_.at(name);
}

absl::Status RunLogs::Append(const std::string& name, absl::string_view lines) {
  ASSIGN_OR_RETURN(File* const file, Log(name));
  return file->Write(lines);
}

absl::Status RunLogs::AddStep(int step, const Metrics& metrics) {
  return Append(kMetricsLog, MetricsLine(step, metrics));
}

absl::Status RunLogs::AddEvaluation(int step, const Metrics& metrics) {
  return Append(kEvaluationsLog, MetricsLine(step, metrics));
}

absl::Status RunLogs::AddCompletions(const v1::JobSpec& spec, int step, const Rollout& rollout,
                                     std::span<const double> advantages, bool replaced) {
  const v1::Prompt& prompt = rollout.assignment->prompt();
  std::string lines;
  for (int index = 0; index < rollout.group.samples_size(); ++index) {
    const v1::Sample& sample = rollout.group.samples(index);
    const bool failed = HasFailedScore(spec, rollout.group, index);
    const std::string reward = Number(rollout.rewards[index].value_or(NAN));
    const std::string start = absl::StrCat(
        "{\"step\": ", step, ", \"row\": ", prompt.row(), ", \"sample\": ", index,
        ", \"serial\": ", rollout.serial, ", \"policy_version\": ", sample.policy_version(),
        ", \"text\": ", DumpJson(sample.text()),
        ", \"reward\": ", failed ? "null, \"counts_as\": " + reward : reward,
        ", \"advantage\": ", Number(replaced ? 0 : advantages[index]),
        ", \"truncated\": ", sample.truncated() ? "true" : "false",
        replaced ? ", \"replaced\": true" : "");
    const std::vector<std::string> ends =
        sample.has_episode()
            ? BranchFields(rollout.group.shared(), sample)
            : std::vector{TokenFields(prompt.token_ids(), sample.token_ids(), sample.logprobs())};
    for (const std::string& end : ends) absl::StrAppend(&lines, start, end, "}\n");
  }
  return Append(kCompletionsLog, lines);
}

absl::Status RunLogs::AddHeldOutCompletions(absl::string_view lines) {
  return Append(kHeldOutCompletionsLog, lines);
}

std::string HeldOutLines(const v1::JobSpec& spec, int step, const v1::Prompt& prompt,
                         const v1::Group& group) {
  const Rewards totals = Totals(spec).Add(group);
  std::string lines;
  for (int index = 0; index < group.samples_size(); ++index) {
    const v1::Sample& sample = group.samples(index);
    Json scores = Json::object();
    Json errors = Json::object();
    for (int reward = 0; reward < spec.rewards_size(); ++reward) {
      const v1::RewardScore& score = group.rewards(reward).scores(index);
      scores[spec.rewards(reward).name()] = score.has_value() ? Json(score.value()) : Json();
      if (score.failed()) errors[spec.rewards(reward).name()] = group.rewards(reward).error();
    }
    absl::StrAppend(&lines, "{\"step\": ", step, ", \"row\": ", prompt.row(),
                    ", \"sample\": ", index, ", \"text\": ", DumpJson(sample.text()),
                    ", \"reward\": ", Number(totals[index].value_or(NAN)),
                    ", \"rewards\": ", DumpJson(scores),
                    errors.empty() ? "" : ", \"errors\": " + DumpJson(errors),
                    ", \"truncated\": ", sample.truncated() ? "true" : "false",
                    sample.has_episode() ? EpisodeFields(sample.episode()) : "",
                    ", \"completion_ids\": [", absl::StrJoin(sample.token_ids(), ","), "]}\n");
  }
  return lines;
}

absl::Status RunLogs::Sync(v1::CheckpointState& state) {
  for (auto& [name, file] : files_) {
    RETURN_IF_ERROR(file.Sync());
    ASSIGN_OR_RETURN((*state.mutable_log_bytes())[name], file.Size());
  }
  return absl::OkStatus();
}

}  // namespace cohort
