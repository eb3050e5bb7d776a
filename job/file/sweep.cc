#include "job/file/sweep.h"

#include <filesystem>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

constexpr size_t kMaxFolderBytes = 120;

std::vector<std::string> SplitValues(absl::string_view text) {
  std::vector<std::string> values(1);
  int depth = 0;
  char quote = 0;
  for (const char c : text) {
    if (c == ',' && depth == 0 && quote == 0) {
      values.emplace_back();
      continue;
    }
    const bool starts = absl::StripAsciiWhitespace(values.back()).empty();
    if (quote != 0) {
      if (c == quote) quote = 0;
    } else if (c == '"' || c == '\'') {
      if (starts || depth > 0) quote = c;
    } else {
      depth += absl::StrContains("[{", c) - (depth > 0 && absl::StrContains("]}", c));
    }
    values.back() += c;
  }
  for (std::string& value : values) absl::StripAsciiWhitespace(&value);
  return values;
}

// It does not depend on the other runs, so a sweep that is widened finds its earlier folders.
std::string FolderFor(const std::string& name) {
  std::string folder = name.substr(0, kMaxFolderBytes);
  for (char& c : folder) {
    if (!absl::ascii_isalnum(c) && !absl::StrContains("._=,+-", c)) c = '_';
  }
  return folder == name ? name : absl::StrCat(folder, "-", absl::Hex(Checksum(name) >> 32));
}

}  // namespace

void SweepRun::Name(v1::JobSpec& job) const {
  const std::string name = absl::StrJoin(overrides, ",");
  job.set_run_name(ToValidUtf8(job.has_run_name() ? job.run_name() + " " + name : name));
  if (!job.output_dir().empty())
    job.set_output_dir(std::filesystem::path(job.output_dir()) / FolderFor(name));
}

absl::StatusOr<std::vector<SweepRun>> ExpandSweep(const std::vector<std::string>& axes) {
  std::vector<SweepRun> runs(1);
  std::set<std::string> keys;
  for (const std::string& axis : axes) {
    const size_t equals = axis.find('=');
    const std::string key(absl::StripAsciiWhitespace(axis.substr(0, equals)));
    if (equals == std::string::npos || key.empty())
      return InputError("--sweep ", axis, " is not KEY=VALUE,VALUE");
    if (key == "output_dir" || key == "run_name")
      return InputError("--sweep gives each run its own ", key, ", so that cannot be swept");
    if (!keys.insert(key).second) return InputError("--sweep has ", key, " twice");
    const std::vector<std::string> values = SplitValues(axis.substr(equals + 1));
    const std::set<std::string> distinct(values.begin(), values.end());
    if (distinct.size() < values.size() || distinct.contains(""))
      return InputError("--sweep ", axis, " has a value that is empty or repeated");
    if (runs.size() * values.size() > kMostSweepRuns)
      return InputError("a sweep may have at most ", kMostSweepRuns, " runs");
    std::vector<SweepRun> longer;
    for (const SweepRun& run : runs) {
      for (const std::string& value : values)
        longer.emplace_back(run).overrides.push_back(absl::StrCat(key, "=", value));
    }
    runs = std::move(longer);
  }
  return runs;
}

}  // namespace cohort
