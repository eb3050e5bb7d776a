#include "cli/job_table.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"
#include "cli/command.h"
#include "job/file/job_file.h"
#include "runtime/base/strings.h"
#include "services/jobs/job_state.h"

namespace cohort {
namespace {

constexpr size_t kMostSettingsInName = 3;
constexpr size_t kMostSettingBytes = 48;

// Each as in "learning_rate=1e-05", but for those that the table shows anyway.
std::vector<std::string> SettingsOf(v1::JobSpec spec) {
  spec.clear_output_dir();
  spec.clear_model();
  spec.clear_run_name();
  std::vector<std::string> settings;
  for (absl::string_view line : absl::StrSplit(JobToYaml(spec), '\n', absl::SkipEmpty())) {
    line.remove_prefix(line.find_first_not_of(" -"));
    if (line.back() != ':') settings.push_back(absl::StrReplaceAll(line, {{": ", "="}}));
  }
  return settings;
}

std::vector<std::string> NamesOf(const v1::ListJobsResponse& list) {
  std::map<std::string, int> uses;
  for (const v1::Job& job : list.jobs()) {
    for (const std::string& setting : SettingsOf(job.spec())) ++uses[setting];
  }
  std::vector<std::string> names;
  for (const v1::Job& job : list.jobs()) {
    std::vector<std::string> own = SettingsOf(job.spec());
    std::erase_if(own,
                  [&](const std::string& setting) { return uses[setting] >= list.jobs_size(); });
    std::ranges::stable_sort(own, {}, [&](const std::string& setting) { return uses[setting]; });
    own.resize(std::min(own.size(), kMostSettingsInName));
    for (std::string& setting : own)
      setting = absl::StrReplaceAll(KeepEnds(setting, kMostSettingBytes), {{"\n", ""}});
    const std::string folder = std::filesystem::path(job.spec().output_dir()).filename();
    if (folder != job.id()) own.insert(own.begin(), folder);
    names.push_back(job.spec().has_run_name() ? job.spec().run_name() : absl::StrJoin(own, " "));
  }
  return names;
}

using Table = std::vector<std::vector<std::string>>;

void PrintTable(Table rows) {
  for (auto& row : rows) std::ranges::transform(row, row.begin(), OneLine);
  const auto width = [](const std::string& text) {
    return std::ranges::count_if(text, [](char c) { return (c & 0xC0) != 0x80; });
  };
  std::vector<int64_t> widths(rows[0].size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width(row[i]));
  }
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += row[i].empty() ? "-" : row[i];
      if (i + 1 < row.size()) line.append(widths[i] + 2 - std::max<int64_t>(width(row[i]), 1), ' ');
    }
    PrintLine(line);
  }
}

std::string StepOf(const v1::Job& job) {
  return job.total_steps() == 0 ? "" : absl::StrCat(job.step(), "/", job.total_steps());
}

std::string RewardOf(const v1::Job& job) {
  return job.has_reward() ? absl::StrFormat("%.3f", job.reward()) : "";
}

std::string BestText(const v1::Job& job) {
  const v1::Point* const best = BestOf(job);
  if (best == nullptr) return "";
  return absl::StrFormat("%s%.3f@%d", job.has_best_held_out_reward() ? "" : "loss=", best->value(),
                         best->step());
}

// One for each job, on one scale.
std::vector<std::string> Sparklines(const v1::ListJobsResponse& list,
                                    const v1::Curve& (v1::Job::*curve)() const) {
  double low = INFINITY, high = -INFINITY;
  for (const v1::Job& job : list.jobs()) {
    for (const v1::Point& point : (job.*curve)().points()) {
      low = std::min(low, point.value());
      high = std::max(high, point.value());
    }
  }
  std::vector<std::string> lines;
  for (const v1::Job& job : list.jobs()) {
    std::string& line = lines.emplace_back();
    for (const v1::Point& point : (job.*curve)().points())
      AppendUtf8(U'▁' + (high > low ? std::lround(7 * (point.value() - low) / (high - low)) : 0),
                 line);
  }
  return lines;
}

}  // namespace

void PrintJobTable(const v1::ListJobsResponse& list) {
  Table rows = {{"ID", "STATE", "PRIORITY", "STEP", "REWARD", "HELD-OUT", "SUBMITTED", "USER",
                 "MODEL", "NAME"}};
  const std::vector<std::string> names = NamesOf(list);
  for (int i = 0; i < list.jobs_size(); ++i) {
    const v1::Job& job = list.jobs(i);
    const absl::Time created = absl::FromUnixSeconds(job.create_time().seconds());
    rows.push_back({job.id(), StateName(job.state()), absl::StrCat(job.priority()), StepOf(job),
                    RewardOf(job), BestText(job),
                    absl::FormatTime("%Y-%m-%d %H:%M", created, absl::LocalTimeZone()), job.user(),
                    job.spec().model(), names[i]});
  }
  PrintTable(rows);
}

void PrintComparison(v1::ListJobsResponse list) {
  const auto rank = [](const v1::Job& job) {
    const v1::Point* const best = BestOf(job);
    if (best == nullptr) return std::pair(1, job.has_reward() ? -job.reward() : INFINITY);
    return std::pair(0, job.has_best_held_out_reward() ? -best->value() : best->value());
  };
  std::stable_sort(list.mutable_jobs()->begin(), list.mutable_jobs()->end(),
                   [&](const v1::Job& a, const v1::Job& b) { return rank(a) < rank(b); });
  const auto names = NamesOf(list), training = Sparklines(list, &v1::Job::training_curve),
             held_out = Sparklines(list, &v1::Job::held_out_curve);
  Table rows = {{"ID", "STATE", "STEP", "REWARD", "BEST HELD-OUT", "TRAINING", "HELD-OUT", "NAME"}};
  for (int i = 0; i < list.jobs_size(); ++i) {
    const v1::Job& job = list.jobs(i);
    rows.push_back({job.id(), StateName(job.state()), StepOf(job), RewardOf(job), BestText(job),
                    training[i], held_out[i], names[i]});
  }
  PrintTable(rows);
}

void PrintUsage(const v1::GetUsageResponse& usage) {
  Table rows = {{"USER", "GENERATED TOKENS", "TRAINED TOKENS", "GPU-HOURS"}};
  for (const auto& [name, used] : usage.users()) {
    rows.push_back({name, WithCommas(used.generated_tokens()), WithCommas(used.trained_tokens()),
                    absl::StrFormat("%.3f", used.gpu_seconds() / 3600)});
  }
  std::sort(rows.begin() + 1, rows.end());
  PrintTable(rows);
}

}  // namespace cohort
