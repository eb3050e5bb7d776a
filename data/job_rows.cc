#include "data/job_rows.h"

#include <set>

#include "absl/strings/str_join.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

Dataset::Options OptionsOf(const v1::JobSpec& spec, bool held_out, const PathPolicy& policy) {
  const auto& paths = held_out ? spec.eval().path() : spec.dataset().path();
  Dataset::Options options = {
      .paths = {paths.begin(), paths.end()},
      .split = {held_out ? spec.eval().split() : spec.dataset().split(), held_out},
      .key_columns = LayoutOf(spec).PromptColumns(),
      .scratch_folder = spec.output_dir(),
      .policy = policy};
  if (const RowLayout layout = LayoutOf(spec); layout.has_answers)
    options.answer_columns.push_back(layout.completion_column);
  for (const v1::RewardSpec& reward : spec.rewards()) {
    if (reward.has_column()) options.answer_columns.push_back(reward.column());
    if (reward.has_builtin()) continue;
    options.answer_columns.insert(options.answer_columns.end(),
                                  {"answer", "solution", "ground_truth"});
  }
  return options;
}

std::set<fs::path> FilesOf(const Dataset::Options& options) {
  std::set<fs::path> files;
  std::error_code ignored;
  for (const fs::path& file : ListDatasetFiles(options.paths, options.split, options.policy)
                                  .value_or(std::vector<fs::path>())) {
    files.insert(fs::weakly_canonical(file, ignored));
  }
  return files;
}

// A split picks files in a folder. It cannot pick rows in a file.
absl::Status CheckSplitIsHeldOut(const v1::JobSpec& spec, const PathPolicy& policy) {
  if (!spec.eval().has_split() || spec.eval().split() == spec.dataset().split())
    return absl::OkStatus();
  const std::set<fs::path> training = FilesOf(OptionsOf(spec, false, policy));
  for (const fs::path& file : FilesOf(OptionsOf(spec, true, policy))) {
    if (!training.contains(file)) continue;
    return InputError("eval.split is ", spec.eval().split(), ", but that gives ", file.string(),
                      ", which holds training rows. Only a folder has splits. Give the held-out ",
                      "rows' own file as eval.path.");
  }
  return absl::OkStatus();
}

}  // namespace

RowLayout LayoutOf(const v1::JobSpec& spec) {
  const v1::DatasetSpec& dataset = spec.dataset();
  RowLayout layout = {.prompt_column = dataset.prompt_column(),
                      .system_prompt = dataset.system_prompt(),
                      .has_answers = spec.method() == "sft"};
  if (dataset.has_completion_column()) layout.completion_column = dataset.completion_column();
  layout.is_chat = spec.has_environment() || spec.has_agent();
  layout.needs_prompt = !layout.has_answers || spec.rewards_size() > 0;
  return layout;
}

absl::StatusOr<Dataset> OpenRows(const v1::JobSpec& spec, bool held_out, const PathPolicy& policy) {
  const Dataset::Options options = OptionsOf(spec, held_out, policy);
  if (options.paths.empty())
    return InputError("the job has no ", held_out ? "eval" : "dataset", ".path");
  ASSIGN_OR_RETURN(Dataset dataset, Dataset::Open(options));
  if (dataset.size() == 0) return InputError(absl::StrJoin(options.paths, ", "), " has no rows");
  if (held_out) RETURN_IF_ERROR(CheckSplitIsHeldOut(spec, policy));
  return dataset;
}

}  // namespace cohort
