#include "learner/output/run_logs.h"

#include <fcntl.h>

#include <charconv>
#include <cmath>

#include "absl/strings/str_join.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr const char* kMetrics = "metrics.jsonl";
constexpr const char* kEvaluations = "eval.jsonl";
constexpr const char* kCompletions = "completions.jsonl";

// The shortest text that reads back to the same value. JSON has no NaN or infinity.
template <typename Real>
std::string Number(Real value) {
  if (!std::isfinite(value)) return "null";
  char text[32];
  return {text, std::to_chars(text, std::end(text), value).ptr};
}

std::string FiguresLine(int step, Figures figures) {
  std::string line = absl::StrCat("{\"step\": ", step);
  const auto add = [&](const std::string& name, double value) {
    absl::StrAppend(&line, ", ", DumpJson(name), ": ", Number(value));
  };
  for (const char* name : {"reward", "loss", "grad_norm", "logprob_gap", "step_time"}) {
    if (const auto first = figures.extract(name)) add(name, first.mapped());
  }
  for (const auto& [name, value] : figures) add(name, value);
  return line + "}\n";
}

}  // namespace

absl::StatusOr<RunLogs> RunLogs::Open(const fs::path& folder, const v1::CheckpointState& state) {
  RunLogs logs(folder);
  for (const char* name : {kMetrics, kEvaluations, kCompletions}) {
    if (!IsFile(folder / name)) continue;
    ASSIGN_OR_RETURN(File* const file, logs.Log(name));
    ASSIGN_OR_RETURN(const int64_t size, file->Size());
    const int64_t kept = state.log_bytes().contains(name) ? state.log_bytes().at(name) : 0;
    if (size > kept) RETURN_IF_ERROR(file->Truncate(kept));
  }
  return logs;
}

absl::StatusOr<File*> RunLogs::Log(const std::string& name) {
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

absl::Status RunLogs::AddStep(int step, const Figures& figures) {
  return Append(kMetrics, FiguresLine(step, figures));
}

absl::Status RunLogs::AddEvaluation(int step, const Figures& figures) {
  return Append(kEvaluations, FiguresLine(step, figures));
}

absl::Status RunLogs::AddCompletions(int step, const Rollout& rollout,
                                     std::span<const double> advantages, bool replaced) {
  const v1::Prompt& prompt = rollout.assignment->prompt();
  const std::string prompt_ids = absl::StrJoin(prompt.token_ids(), ",");
  const auto number = [](std::string* out, float value) { *out += Number(value); };
  std::string lines;
  for (int index = 0; index < rollout.group.samples_size(); ++index) {
    const v1::Sample& sample = rollout.group.samples(index);
    absl::StrAppend(&lines, "{\"step\": ", step, ", \"row\": ", prompt.row(),
                    ", \"sample\": ", index, ", \"serial\": ", rollout.serial,
                    ", \"policy_version\": ", sample.policy_version(),
                    ", \"text\": ", DumpJson(sample.text()),
                    ", \"reward\": ", Number(rollout.rewards[index].value_or(NAN)),
                    ", \"advantage\": ", Number(replaced ? 0 : advantages[index]),
                    ", \"truncated\": ", sample.truncated() ? "true" : "false",
                    replaced ? ", \"replaced\": true" : "", ", \"prompt_ids\": [", prompt_ids,
                    "], \"completion_ids\": [", absl::StrJoin(sample.token_ids(), ","),
                    "], \"logprobs\": [", absl::StrJoin(sample.logprobs(), ",", number), "]}\n");
  }
  return Append(kCompletions, lines);
}

absl::Status RunLogs::Sync(v1::CheckpointState& state) {
  for (auto& [name, file] : files_) {
    RETURN_IF_ERROR(file.Sync());
    ASSIGN_OR_RETURN((*state.mutable_log_bytes())[name], file.Size());
  }
  return absl::OkStatus();
}

}  // namespace cohort
