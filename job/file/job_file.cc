#include "job/file/job_file.h"

#include <algorithm>
#include <cstdlib>
#include <functional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "job/file/binder.h"
#include "job/file/document.h"
#include "job/file/settings.h"
#include "rewards/spec/episode_spec.h"
#include "rewards/spec/reward_spec.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

// Replaces each path of the job by `change(path)`. A model's name counts if `is_path` says so.
void ChangePaths(v1::JobSpec& job, const std::function<bool(const std::string&)>& is_path,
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
  if (job.has_dataset()) std::ranges::for_each(*job.mutable_dataset()->mutable_path(), apply);
  if (job.has_eval()) std::ranges::for_each(*job.mutable_eval()->mutable_path(), apply);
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

absl::Status FillAndValidate(v1::JobSpec& job) {
  FillDefaults(job);
  RETURN_IF_ERROR(NormalizeEpisodes(job));
  RETURN_IF_ERROR(Validate(job));
  return NormalizeRewards(job);
}

absl::StatusOr<BoundJob> Bind(absl::string_view bytes, absl::string_view name,
                              const std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(Node document, ParseDocument(bytes, name));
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
  ChangePaths(job, is_folder, [&](const std::string& path) {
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
  ChangePaths(job, [](const std::string&) { return true; }, ExpandHome);
  // With the folder's links followed, a leading .. can be removed without changing its meaning.
  std::error_code error;
  const fs::path base = fs::canonical(file.has_parent_path() ? file.parent_path() : ".", error);
  if (error) return FileError("find the folder of", file, error.value());
  RETURN_IF_ERROR(bound.Locate(CompleteJob(job, base)));
  return std::move(job);
}

}  // namespace cohort
