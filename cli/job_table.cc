#include "cli/job_table.h"

#include <algorithm>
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

}  // namespace

void PrintJobTable(const v1::ListJobsResponse& list) {
  constexpr absl::string_view kRow = "%-16s  %-10s  %8s  %11s  %7s  %-16s  %-*s  %s";
  int width = 5;
  for (const v1::Job& job : list.jobs()) width = std::max<int>(width, job.spec().model().size());
  PrintLine(absl::StrFormat(kRow, "ID", "STATE", "PRIORITY", "STEP", "REWARD", "SUBMITTED", width,
                            "MODEL", "NAME"));
  const std::vector<std::string> names = NamesOf(list);
  for (int i = 0; i < list.jobs_size(); ++i) {
    const v1::Job& job = list.jobs(i);
    const absl::Time created = absl::FromUnixSeconds(job.create_time().seconds());
    PrintLine(absl::StrFormat(
        kRow, job.id(), StateName(job.state()), absl::StrCat(job.priority()),
        job.total_steps() == 0 ? "-" : absl::StrCat(job.step(), "/", job.total_steps()),
        job.has_reward() ? absl::StrFormat("%.3f", job.reward()) : "-",
        absl::FormatTime("%Y-%m-%d %H:%M", created, absl::LocalTimeZone()), width,
        job.spec().model(), names[i].empty() ? "-" : names[i]));
  }
}

}  // namespace cohort
