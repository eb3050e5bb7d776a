#include "data/job_rows.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "model/hub/hub_dataset.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

template <typename Rows>
absl::StatusOr<HubDataset> FetchRows(const Rows& rows, bool held_out,
                                     const std::function<bool()>& cancelled) {
  const auto choose = [&](const Json& configs, const std::vector<std::string>& files) {
    return ChooseByCard(configs, files, rows.name(), {rows.split(), held_out});
  };
  return FetchDataset(rows.path(0), rows.revision(), choose, cancelled);
}

template <typename Rows>
bool IsOnHub(const Rows& rows) {
  return rows.path_size() == 1 && IsHubDataset(rows.path(0));
}

template <typename Rows>
absl::Status PinRows(Rows& rows, const Rows& before, bool held_out,
                     const std::function<bool()>& cancelled) {
  if (!IsOnHub(rows)) return absl::OkStatus();
  if (!rows.has_revision() && IsOnHub(before) && before.path(0) == rows.path(0))
    rows.set_revision(before.revision());
  ASSIGN_OR_RETURN(const HubDataset dataset, FetchRows(rows, held_out, cancelled));
  rows.set_revision(dataset.commit);
  return absl::OkStatus();
}

template <typename Rows>
absl::StatusOr<Dataset::Options> FindFiles(const Rows& rows, bool held_out,
                                           const PathPolicy& policy) {
  if (!IsOnHub(rows)) {
    return Dataset::Options{.paths = {rows.path().begin(), rows.path().end()},
                            .split = {rows.split(), held_out, rows.name()},
                            .policy = policy};
  }
  ASSIGN_OR_RETURN(const HubDataset dataset, FetchRows(rows, held_out, {}));
  return Dataset::Options{.paths = {dataset.files.begin(), dataset.files.end()}};
}

absl::StatusOr<Dataset::Options> OptionsOf(const v1::JobSpec& spec, bool held_out,
                                           const PathPolicy& policy) {
  ASSIGN_OR_RETURN(Dataset::Options options, held_out ? FindFiles(spec.eval(), true, policy)
                                                      : FindFiles(spec.dataset(), false, policy));
  const RowLayout layout = LayoutOf(spec);
  options.key_columns = layout.PromptColumns();
  for (const std::string& name : layout.CompletionColumns()) options.key_columns.push_back(name);
  options.scratch_folder = spec.output_dir();
  for (const v1::RewardSpec& reward : spec.rewards()) {
    if (reward.has_column()) options.answer_columns.push_back(reward.column());
    if (reward.has_builtin()) continue;
    options.answer_columns.insert(options.answer_columns.end(),
                                  {"answer", "solution", "ground_truth"});
  }
  return options;
}

std::set<fs::path> FilesOf(const absl::StatusOr<Dataset::Options>& found) {
  const Dataset::Options options = found.value_or(Dataset::Options());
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
  // Files that are not named for a split are given to any job that names none.
  const bool has_splits = IsOnHub(spec.eval()) || std::ranges::any_of(spec.eval().path(), IsFolder);
  if (spec.eval().has_split() ? spec.eval().split() == spec.dataset().split() : !has_splits)
    return absl::OkStatus();
  const std::set<fs::path> training = FilesOf(OptionsOf(spec, false, policy));
  for (const fs::path& file : FilesOf(OptionsOf(spec, true, policy))) {
    if (!training.contains(file)) continue;
    if (IsOnHub(spec.eval()) || !spec.eval().has_split()) {
      return InputError(spec.eval().path(0), " has no held-out split: ", file.filename().string(),
                        " holds training rows. Give other rows as eval.path.");
    }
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
  layout.completion_column = dataset.completion_column();
  layout.wants_roles = spec.assistant_only_loss();
  layout.trains_all = spec.has_assistant_only_loss() && !spec.assistant_only_loss();
  layout.may_be_blank = spec.has_environment();
  layout.is_chat = spec.has_environment() || spec.has_agent();
  if (dataset.has_prompt_template())
    layout.prompt_template = *PromptTemplate::Parse(dataset.prompt_template());
  layout.needs_prompt = !layout.has_answers || spec.rewards_size() > 0;
  return layout;
}

absl::Status PinDatasets(v1::JobSpec& spec, const v1::JobSpec* before,
                         const std::function<bool()>& cancelled) {
  const v1::JobSpec& earlier = before != nullptr ? *before : v1::JobSpec::default_instance();
  RETURN_IF_ERROR(PinRows(*spec.mutable_dataset(), earlier.dataset(), false, cancelled));
  if (!spec.has_eval()) return absl::OkStatus();
  const bool follows = !spec.eval().has_revision() && IsOnHub(spec.eval()) &&
                       spec.eval().path(0) == spec.dataset().path(0);
  if (follows) spec.mutable_eval()->set_revision(spec.dataset().revision());
  return PinRows(*spec.mutable_eval(), earlier.eval(), true, cancelled);
}

absl::StatusOr<Dataset> OpenRows(const v1::JobSpec& spec, bool held_out, const PathPolicy& policy) {
  ASSIGN_OR_RETURN(const Dataset::Options options, OptionsOf(spec, held_out, policy));
  if (options.paths.empty())
    return InputError("the job has no ", held_out ? "eval" : "dataset", ".path");
  ASSIGN_OR_RETURN(Dataset dataset, Dataset::Open(options));
  if (dataset.size() == 0) return InputError(absl::StrJoin(options.paths, ", "), " has no rows");
  if (held_out) RETURN_IF_ERROR(CheckSplitIsHeldOut(spec, policy));
  return dataset;
}

}  // namespace cohort
