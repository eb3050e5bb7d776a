#include "learner/output/run_logs.h"

#include <fcntl.h>

#include <charconv>
#include <cmath>

#include "absl/strings/str_join.h"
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
    ASSIGN_OR_RETURN(File file,
                     File::Open(folder_ / name, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW));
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
  const std::string prompt_ids = absl::StrJoin(prompt.token_ids(), ",");
  const auto number = [](std::string* out, float value) { *out += Number(value); };
  std::string lines;
  for (int index = 0; index < rollout.group.samples_size(); ++index) {
    const v1::Sample& sample = rollout.group.samples(index);
    const bool failed = HasFailedScore(spec, rollout.group, index);
    const std::string reward = Number(rollout.rewards[index].value_or(NAN));
    absl::StrAppend(&lines, "{\"step\": ", step, ", \"row\": ", prompt.row(),
                    ", \"sample\": ", index, ", \"serial\": ", rollout.serial,
                    ", \"policy_version\": ", sample.policy_version(),
                    ", \"text\": ", DumpJson(sample.text()),
                    ", \"reward\": ", failed ? "null, \"counts_as\": " + reward : reward,
                    ", \"advantage\": ", Number(replaced ? 0 : advantages[index]),
                    ", \"truncated\": ", sample.truncated() ? "true" : "false",
                    replaced ? ", \"replaced\": true" : "", ", \"prompt_ids\": [", prompt_ids,
                    "], \"completion_ids\": [", absl::StrJoin(sample.token_ids(), ","),
                    "], \"logprobs\": [", absl::StrJoin(sample.logprobs(), ",", number), "]}\n");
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
