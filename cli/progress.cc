#include "cli/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "cli/command.h"
#include "runtime/base/log.h"
#include "runtime/base/strings.h"
#include "services/monitor/measure.h"

namespace cohort {
namespace {

// The time left follows the recent steps, since completions grow or shrink during a run.
constexpr size_t kStepsAveraged = 20;

bool CanStyle() {
  const char* const terminal = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 && std::getenv("NO_COLOR") == nullptr && terminal != nullptr &&
         absl::string_view(terminal) != "dumb";
}

// The reward itself is left out where no completion was scored.
bool HasRewards(const v1::Measures& measures) {
  return FindMeasure(measures, "reward") || FindMeasure(measures, "frac_unscored");
}

}  // namespace

std::string ShortDuration(double seconds) {
  const int64_t whole = std::llround(std::clamp(seconds, 0.0, 1e12));
  if (whole < 60) return absl::StrFormat("%ds", whole);
  if (whole < 3600) return absl::StrFormat("%dm%02ds", whole / 60, whole % 60);
  return absl::StrFormat("%dh%02dm", whole / 3600, whole / 60 % 60);
}

std::string ProgressPrinter::DescribeStep(const v1::Measures& step) {
  const int width = std::to_string(step.total_steps()).size();
  std::string line = absl::StrFormat("step %*d/%d", width, step.step(), step.total_steps());
  const std::optional<double> reward = FindMeasure(step, "reward");
  if (HasRewards(step))
    line += reward ? absl::StrFormat("  reward %6.3f", *reward) : "  reward   none";
  if (const auto loss = FindMeasure(step, "loss"))
    absl::StrAppendFormat(&line, "  loss %7.4f", *loss);
  if (const auto length = FindMeasure(step, "completions/mean_length")) {
    absl::StrAppendFormat(&line, "  length %4.0f", *length);
  }
  if (const auto rate = FindMeasure(step, "tokens_per_second")) {
    absl::StrAppendFormat(&line, "  %6s tokens/s", WithCommas(std::llround(*rate)));
  }
  if (const auto seconds = FindMeasure(step, "step_time")) recent_step_seconds_.push_back(*seconds);
  if (recent_step_seconds_.size() > kStepsAveraged) recent_step_seconds_.pop_front();
  if (const int left = step.total_steps() - step.step();
      left > 0 && !recent_step_seconds_.empty()) {
    const double total = std::reduce(recent_step_seconds_.begin(), recent_step_seconds_.end());
    absl::StrAppend(&line, "  ", ShortDuration(total / recent_step_seconds_.size() * left),
                    " left");
  }
  return line;
}

std::string ProgressPrinter::DescribeEvaluation(const v1::Measures& evaluation) {
  const std::optional<double> reward = FindMeasure(evaluation, "reward");
  const std::optional<double> loss = FindMeasure(evaluation, "loss");
  if (loss && !HasRewards(evaluation))
    return absl::StrFormat("held-out loss at step %d: %.4f", evaluation.step(), *loss);
  std::string line = absl::StrCat("held-out reward at step ", evaluation.step(), ": ",
                                  reward ? absl::StrFormat("%.3f", *reward) : "none");
  if (evaluation.step() == 0) {
    starting_reward_ = reward;
  } else if (reward && starting_reward_) {
    absl::StrAppendFormat(&line, " (%+.3f since the start)", *reward - *starting_reward_);
  }
  if (loss) absl::StrAppendFormat(&line, "  loss %.4f", *loss);
  std::map<int, double> passes;
  for (const auto& [name, value] : evaluation.values()) {
    if (name.starts_with("pass@")) passes[std::atoi(name.c_str() + 5)] = value;
  }
  for (const auto& [k, value] : passes) absl::StrAppendFormat(&line, "  pass@%d %.3f", k, value);
  return line;
}

std::string ProgressPrinter::Describe(const v1::JobEvent& event) {
  switch (event.kind_case()) {
    case v1::JobEvent::kStep:
      return DescribeStep(event.step());
    case v1::JobEvent::kEvaluation:
      return DescribeEvaluation(event.evaluation());
    case v1::JobEvent::kPhase:
      return event.phase();
    case v1::JobEvent::kWarning:
      return event.warning();
    case v1::JobEvent::kPrinted:
      return "the job's Python code printed:\n" +
             std::string(absl::StripTrailingAsciiWhitespace(event.printed()));
    case v1::JobEvent::kCheckpoint:
      return absl::StrCat("saved a checkpoint at step ", event.checkpoint());
    case v1::JobEvent::kResumedFrom:
      return absl::StrCat("resuming from step ", event.resumed_from());
    default:
      return "";
  }
}

void ProgressPrinter::Print(const v1::JobEvent& event) {
  std::string line = Describe(event);
  if (line.empty()) return;
  line.insert(0, prefix_);
  if (event.has_warning()) return LogWarning(line);
  if (LogJsonRequested() || event.has_printed()) return LogInfo(line);
  PrintLine(OneLine(line), /*bold=*/event.has_evaluation() && CanStyle());
}

}  // namespace cohort
