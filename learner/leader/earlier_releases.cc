#include "learner/leader/earlier_releases.h"

#include <re2/re2.h>

#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "data/job_rows.h"
#include "data/row_rules.h"
#include "rewards/spec/episode_spec.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// A checkpoint of format 1 does not say which files it read. Its release looked in fewer folders
// than this one, and knew `train` only as a whole word, so it may have had as many other rows.
std::vector<Change> FilesOfDoubt(const RunSetup& run) {
  static const LazyRE2 kTakenThen = {R"((data/|train/)?([^/]*[-_. ])?train[-_. /][^/]*)"};
  const v1::DatasetSpec& dataset = run.job.spec.dataset();
  if (dataset.has_split()) return {};
  for (const fs::path& file : run.rows->dataset().Files()) {
    for (const std::string& folder : dataset.path()) {
      const std::string name = file.lexically_relative(folder);
      if (IsWithin(file, folder) && absl::StrContains(name, "train") &&
          !RE2::FullMatch(name, *kTakenThen))
        return {{"dataset", "the release that began the run did not read " + file.string()}};
    }
  }
  return {};
}

// What the job uses of all that release 0.3.0 corrected in reading a model's answers.
std::vector<std::string> CorrectedReadings(const ResolvedJob& job) {
  const std::set<std::string> graders = {"exact_match", "edit_similarity", "numeric_answer",
                                         "boxed_answer"};
  std::vector<std::string> corrected;
  if (HasEpisodes(job.spec)) corrected.emplace_back("tool calls");
  if (!job.spec.rewards().empty() && absl::StartsWith(job.config.model_type, "gemma4"))
    corrected.emplace_back("Gemma 4's thoughts");
  for (const v1::RewardSpec& reward : job.spec.rewards()) {
    if (graders.contains(reward.builtin())) corrected.push_back("answers for " + reward.builtin());
  }
  return corrected;
}

}  // namespace

absl::Status JudgeEarlierRelease(const v1::CheckpointState& before, RunSetup& run,
                                 const OutputFolder& output, const Reporter& reporter) {
  const v1::JobSpec& spec = run.job.spec;
  if (before.inputs().row_rules() == kRowRules) return absl::OkStatus();
  if (!before.has_inputs())
    RETURN_IF_ERROR(JudgeChanges(FilesOfDoubt(run), spec, output, reporter));
  if (before.step() >= run.total_steps) {  // No row is read unless the job is made longer.
    run.state.mutable_inputs()->set_row_rules(before.inputs().row_rules());
    return absl::OkStatus();
  }
  reporter.Phase("checking that this release reads the rows as the run has");
  ASSIGN_OR_RETURN(const std::string change,
                   ChangeSinceFirstRules(*run.rows, spec, run.job.model_folder,
                                         reporter.control().stop_requested));
  if (!change.empty()) {
    ForgetBest(run.state);
    RETURN_IF_ERROR(JudgeChanges({{"dataset", change}}, spec, output, reporter));
  }
  if (SkipsBadRows(spec)) reporter.Warn("this release may take rows that the run has skipped");
  if (const auto corrected = CorrectedReadings(run.job); !corrected.empty()) {
    reporter.Warn(absl::StrCat("the run began before release 0.3.0, which corrects how it reads ",
                               absl::StrJoin(corrected, " and "),
                               ". Rewards may differ from here on: see the changelog."));
  }
  return absl::OkStatus();
}

}  // namespace cohort
