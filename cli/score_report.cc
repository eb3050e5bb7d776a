#include "cli/score_report.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "cli/command.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

std::string Cell(double value, bool failed = false) {
  return failed ? "failed" : std::isnan(value) ? "none" : absl::StrFormat("%.4f", value);
}

}  // namespace

void ScoreReport::Add(int64_t row, const std::vector<v1::RewardOutcome>& outcomes) {
  if (lines_ == 0) {
    std::vector<std::string> names = {"reward"};
    for (const v1::RewardSpec& reward : job_.rewards()) names.push_back(reward.name());
    PrintRow("row", names);
  }
  v1::Group group;
  group.mutable_rewards()->Add(outcomes.begin(), outcomes.end());
  while (group.samples_size() < outcomes.front().scores_size()) group.add_samples();
  const Rewards totals = totals_.Add(group);
  const Rewards counted = TotalRewards(job_, group);
  for (int sample = 0; sample < group.samples_size(); ++sample) {
    const std::optional<double>& total = totals[sample];
    Json line = {{"row", row}, {"reward", total ? Json(*total) : Json()}};
    if (counted[sample] && !total) line["counts_as"] = *counted[sample];
    std::vector<std::string> cells = {
        Cell(total.value_or(NAN), HasFailedScore(job_, group, sample))};
    for (int i = 0; i < job_.rewards_size(); ++i) {
      const std::string& name = job_.rewards(i).name();
      const v1::RewardScore& score = outcomes[i].scores(sample);
      cells.push_back(Cell(score.has_value() ? score.value() : NAN, score.failed()));
      if (score.has_value()) scores_[i].Add(score.value());
      failed_[i] += score.failed();
      line["rewards"][name] = score.has_value() ? Json(score.value()) : Json();
      if (score.failed()) line["errors"][name] = last_error_ = outcomes[i].error();
      for (const auto& [key, value] : outcomes[i].metrics()) line["metrics"][name][key] = value;
    }
    ++lines_;
    failures_ += line.contains("errors");
    if (json_) PrintLine(DumpJson(line));
    PrintRow(absl::StrCat(row), cells);
  }
}

absl::Status ScoreReport::Finish() const {
  std::vector<std::string> means = {Cell(totals_.Mean())};
  for (int i = 0; i < job_.rewards_size(); ++i) {
    means.push_back(Cell(scores_[i].MeanWith(totals_.WorstScore(i), failed_[i])));
  }
  PrintRow("mean", means);
  if (failures_ == 0) return absl::OkStatus();
  return Fault(failures_, " of ", lines_,
               " completions were not scored. The last error: ", last_error_);
}

void ScoreReport::PrintRow(absl::string_view label, const std::vector<std::string>& cells) const {
  if (json_) return;
  std::string text = absl::StrFormat("%6s  %8s", label, cells[0]);
  for (int i = 0; i < job_.rewards_size(); ++i) {
    absl::StrAppendFormat(&text, "  %*s", std::max<int>(8, job_.rewards(i).name().size()),
                          cells[i + 1]);
  }
  PrintLine(text);
}

}  // namespace cohort
