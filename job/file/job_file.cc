#include "job/file/job_file.h"

#include <algorithm>
#include <cstdlib>
#include <functional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "data/readers/splits.h"
#include "job/file/binder.h"
#include "job/file/document.h"
#include "job/file/settings.h"
#include "model/hub/hub_dataset.h"
#include "rewards/spec/episode_spec.h"
#include "rewards/spec/reward_spec.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

using IsPath = std::function<bool(const std::string&)>;

// Replaces each path of the job by `change(path)`. The name of a model counts if `is_path` says so,
// and that of a dataset if `is_rows_path` does.
void ChangePaths(v1::JobSpec& job, const IsPath& is_path, const IsPath& is_rows_path,
                 const std::function<std::string(const std::string&)>& change) {
  const auto apply = [&](std::string& path) {
    if (!path.empty()) path = change(path);
  };
  if (is_path(job.model())) apply(*job.mutable_model());
  if (job.teacher().has_model() && is_path(job.teacher().model()))
    apply(*job.mutable_teacher()->mutable_model());
  if (job.teacher().has_adapter()) apply(*job.mutable_teacher()->mutable_adapter());
  if (job.has_chat_template()) apply(*job.mutable_chat_template());
  apply(*job.mutable_output_dir());
  const auto apply_to_rows = [&](auto& paths) {
    if (paths.size() != 1 || is_rows_path(paths[0])) std::ranges::for_each(paths, apply);
  };
  if (job.has_dataset()) apply_to_rows(*job.mutable_dataset()->mutable_path());
  if (job.has_eval()) apply_to_rows(*job.mutable_eval()->mutable_path());
  if (job.lora().has_init_from()) apply(*job.mutable_lora()->mutable_init_from());
  const auto apply_to_code = [&](std::string& text) {
    const PythonTarget target = PythonTarget::Parse(text);
    if (target.is_file()) text = change(target.source) + ":" + target.function;
  };
  for (v1::RewardSpec& reward : *job.mutable_rewards()) {
    if (reward.has_python()) apply_to_code(*reward.mutable_python());
  }
  std::ranges::for_each(*job.mutable_tools(), apply_to_code);
  if (job.environment().has_python()) apply_to_code(*job.mutable_environment()->mutable_python());
  if (job.has_agent()) apply_to_code(*job.mutable_agent()->mutable_python());
}

std::string ExpandHome(const std::string& path) {
  const char* const home = std::getenv("HOME");
  if (home == nullptr || (path != "~" && !path.starts_with("~/"))) return path;
  return home + path.substr(1);
}

// NAME or OWNER/NAME, by the hub's rules.
bool LooksLikeHubId(absl::string_view text) {
  const std::vector<absl::string_view> parts = absl::StrSplit(text, '/');
  return parts.size() <= 2 && std::ranges::all_of(parts, [](absl::string_view part) {
           return !part.empty() && part.front() != '.' && std::ranges::all_of(part, [](char c) {
             return absl::ascii_isalnum(c) || absl::StrContains("._-", c);
           });
         });
}

// A mistyped path into a folder of the user's own is not sent to the hub.
bool IsOwnRows(const fs::path& name, const fs::path& base) {
  return !LooksLikeHubId(name.native()) || !name.has_parent_path() || IsDataFile(name) ||
         IsTaken(base / name.parent_path());
}

template <typename Rows>
absl::Status CheckHubSettings(const Rows& rows, const char* setting) {
  // A folder's card may list configurations too.
  const bool bad_name = rows.has_name() && !std::ranges::all_of(rows.path(), IsFolder);
  if ((!bad_name && !rows.has_revision()) || IsHubDataset(rows.path(0))) return absl::OkStatus();
  return InputError(setting, bad_name ? ".name" : ".revision",
                    " is for a hub id such as openai/gsm8k, but ", setting, ".path is ",
                    rows.path(0), ". Remove it.");
}

absl::Status FillAndValidate(v1::JobSpec& job) {
  FillDefaults(job);
  RETURN_IF_ERROR(NormalizeEpisodes(job));
  RETURN_IF_ERROR(Validate(job));
  return NormalizeRewards(job);
}

absl::StatusOr<BoundJob> Bind(absl::string_view bytes, absl::string_view name,
                              const std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(Node document, ParseDocument(bytes, name));
  if (document.kind != Node::Kind::kMap) {
    return InputError(name, document.kind == Node::Kind::kNull ? " is empty" : " is not a job",
                      ". A job has lines of the form `key: value`; `cohort init` writes one.");
  }
  for (const std::string& text : overrides) RETURN_IF_ERROR(ApplyOverride(text, document));
  return BindJob(document, name);
}

}  // namespace

absl::Status CompleteJob(v1::JobSpec& job, const fs::path& base) {
  RETURN_IF_ERROR(FillAndValidate(job));
  const auto is_folder = [&](const std::string& model) {
    return !LooksLikeHubId(model) || IsFolder(base / model);
  };
  const bool own = job.has_model_revision() && is_folder(job.model());
  if (own || (job.teacher().has_model_revision() && is_folder(job.teacher().model()))) {
    return InputError(own ? "" : "teacher.",
                      "model_revision is for a hub id, but the model is a folder. Remove it.");
  }
  absl::Status status;
  const auto is_own_rows = [&](const std::string& name) { return IsOwnRows(name, base); };
  ChangePaths(job, is_folder, is_own_rows, [&](const std::string& path) {
    if (path.starts_with("~/") || absl::StrContains(path, '\0')) {
      status = InputError("the path ", path, " has no meaning here. Write it out in full.");
    }
    const fs::path full = (base / path).lexically_normal();
    // A message whose text is not UTF-8 cannot be read back.
    if (ToValidUtf8(full.native()) != full.native()) {
      status = InputError("the name of the folder ", ToValidUtf8(base.native()), " is not UTF-8");
    }
    return (full.has_filename() ? full : full.parent_path()).string();
  });
  status.Update(CheckHubSettings(job.dataset(), "dataset"));
  status.Update(CheckHubSettings(job.eval(), "eval"));
  return status;
}

absl::StatusOr<v1::JobSpec> ParseJob(absl::string_view bytes, absl::string_view name,
                                     const std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(BoundJob bound, Bind(bytes, name, overrides));
  v1::JobSpec trial = bound.job;
  RETURN_IF_ERROR(bound.Locate(FillAndValidate(trial)));
  return std::move(bound.job);
}

absl::StatusOr<v1::JobSpec> ParseSettings(absl::string_view bytes, absl::string_view name) {
  if (bytes.size() > kMaxJobBytes) return InputError(name, " is over ", HumanBytes(kMaxJobBytes));
  ASSIGN_OR_RETURN(BoundJob bound, Bind(bytes, name, {}));
  return std::move(bound.job);
}

absl::StatusOr<v1::JobSpec> ReadJob(const fs::path& file,
                                    const std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(file, kMaxJobBytes));
  return ParseJob(bytes, file.string(), overrides);
}

absl::StatusOr<v1::JobSpec> LoadJob(const fs::path& file,
                                    const std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(file, kMaxJobBytes));
  ASSIGN_OR_RETURN(BoundJob bound, Bind(bytes, file.string(), overrides));
  v1::JobSpec& job = bound.job;
  if (job.output_dir().empty()) job.set_output_dir("runs" / file.stem());
  const auto any = [](const std::string&) { return true; };
  ChangePaths(job, any, any, ExpandHome);
  // With the folder's links followed, a leading .. can be removed without changing its meaning.
  std::error_code error;
  const fs::path base = fs::canonical(file.has_parent_path() ? file.parent_path() : ".", error);
  if (error) return FileError("find the folder of", file, error.value());
  RETURN_IF_ERROR(bound.Locate(CompleteJob(job, base)));
  return std::move(job);
}

}  // namespace cohort
