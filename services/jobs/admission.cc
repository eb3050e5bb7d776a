#include "services/jobs/admission.h"

#include <algorithm>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "data/readers/splits.h"
#include "job/file/job_file.h"
#include "learner/output/ownership.h"
#include "model/hub/hub_dataset.h"
#include "model/hub/visibility.h"
#include "rewards/spec/episode_spec.h"
#include "rewards/spec/reward_spec.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "runtime/rpc/access.h"

namespace cohort {
namespace {

// Bounds the work of one request. A model or a run has far fewer.
constexpr int kMaxFolderEntries = 100'000;
constexpr const char* kUsersFolder = "users";

template <typename... Parts>
absl::Status Denied(const Parts&... parts) {
  return absl::PermissionDeniedError(absl::StrCat(parts...));
}

absl::StatusOr<fs::path> OperatorFolder(absl::string_view flag, const fs::path& path) {
  if (path.empty()) return InputError(flag, " is missing");
  std::error_code error;
  fs::path folder = fs::canonical(path, error);
  if (!IsFolder(folder)) return InputError(flag, " ", path.string(), " is not a folder");
  return folder;
}

bool Holds(const fs::path& folder, const fs::path& path) {
  return PathPolicy({folder}).Check(path).ok();
}

// The files of such a folder are opened by name, so the links among them must be checked too.
absl::Status CheckLinksIn(const fs::path& folder, const PathPolicy& policy) {
  if (!IsFolder(folder)) return absl::OkStatus();
  std::error_code error;
  int entries = 0;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::follow_directory_symlink,
                                         error);
  for (; !error && entry != fs::end(entry); entry.increment(error)) {
    if (++entries > kMaxFolderEntries) {
      return InputError(folder.string(), " holds over ", WithCommas(kMaxFolderEntries), " files");
    }
    if (entry->is_symlink(error)) RETURN_IF_ERROR(policy.Check(entry->path()));
  }
  return error ? FileError("list", folder, error.value()) : absl::OkStatus();
}

bool IsUrl(absl::string_view text) {
  return absl::StartsWith(text, "http://") || absl::StartsWith(text, "https://");
}

// HOST:PORT in one spelling, from that or from a URL. Empty if it is neither.
std::string HostAndPort(absl::string_view text) {
  std::string authority(text);
  if (IsUrl(text)) {
    const absl::string_view rest = text.substr(text.find("//") + 2);
    authority = std::string(rest.substr(0, rest.find('/')));
    if (!absl::StrContains(authority, ':') || authority.ends_with(']')) {
      authority += absl::StartsWith(text, "https") ? ":443" : ":80";
    }
  }
  const absl::StatusOr<Address> address = Address::Parse(authority);
  return address.ok() ? address->ToString() : "";
}

std::vector<fs::path> ReadableRoots(const AdmissionOptions& options) {
  std::vector<fs::path> roots(options.model_folders.begin(), options.model_folders.end());
  roots.push_back(options.data_root);
  return roots;
}

bool IsAnothers(const fs::path& path, const fs::path& home, const AdmissionOptions& options,
                const fs::path& state_dir) {
  std::error_code ignored;
  const auto is_it = [&](const fs::path& secret) { return fs::equivalent(secret, path, ignored); };
  if (std::ranges::any_of(options.secrets, is_it)) return true;
  if (path.filename().string().starts_with("jobs.sqlite") &&
      fs::equivalent(path.parent_path(), state_dir, ignored))
    return true;
  if (IsWithin(path, home)) return false;
  if (IsWithin(path, home.parent_path())) return true;
  for (fs::path folder = path;
       IsWithin(folder.parent_path(), options.data_root) && folder.has_filename();
       folder = folder.parent_path()) {
    if (IsOutputFolder(folder)) return true;
  }
  return false;
}

}  // namespace

Admission::Admission(AdmissionOptions options, fs::path state_dir)
    : options_(std::move(options)),
      state_dir_(std::move(state_dir)),
      home_(options_.data_root),
      readable_(ReadableRoots(options_)),
      writable_(std::vector{home_}) {}

Admission Admission::For(const User& user) const {
  Admission own = *this;
  if (user.is_admin()) return own;
  std::error_code ignored;
  own.home_ = fs::weakly_canonical(options_.data_root / kUsersFolder, ignored) / user.name;
  own.may_run_python_ = user.python_rewards;
  own.writable_ = PathPolicy({own.home_});
  std::vector<fs::path> roots = ReadableRoots(options_);
  roots.push_back(own.home_);
  own.readable_ = PathPolicy(
      roots, [home = own.home_, options = options_, state_dir = state_dir_](const fs::path& path) {
        return IsAnothers(path, home, options, state_dir);
      });
  return own;
}

absl::StatusOr<Admission> Admission::Create(AdmissionOptions options, const fs::path& state_dir) {
  ASSIGN_OR_RETURN(options.data_root, OperatorFolder("--data-root", options.data_root));
  for (std::string& folder : options.model_folders) {
    ASSIGN_OR_RETURN(folder, OperatorFolder("--model-dir", folder));
  }
  for (const std::string& address : options.rewards) {
    if (!HostAndPort(address).empty()) continue;
    return InputError("--allow-reward ", address, " is neither HOST:PORT nor a URL");
  }
  return Admission(std::move(options), fs::absolute(state_dir));
}

absl::StatusOr<v1::JobSpec> Admission::Admit(v1::JobSpec spec, const std::string& id) const {
  const size_t bytes = spec.ByteSizeLong();
  if (bytes > kMaxJobBytes) return InputError("the job is over ", HumanBytes(kMaxJobBytes));
  spec.DiscardUnknownFields();
  if (spec.ByteSizeLong() != bytes) {
    return InputError("the job has settings that this service does not know. Upgrade the service.");
  }
  if (spec.output_dir().empty()) spec.set_output_dir("runs/" + id);
  if (home_ != options_.data_root) {
    // An adapter is most often one that an earlier job of the same user wrote.
    const auto find_adapter = [this](std::string& path) {
      const fs::path shared = options_.data_root / path;
      if (IsTaken(home_ / path) || !IsTaken(shared) || !readable_.Check(shared).ok())
        path = home_ / path;
    };
    if (spec.lora().has_init_from()) find_adapter(*spec.mutable_lora()->mutable_init_from());
    if (spec.teacher().has_adapter()) find_adapter(*spec.mutable_teacher()->mutable_adapter());
    spec.set_output_dir(home_ / spec.output_dir());
  }
  const auto look_up = [this](std::string& name) {
    for (const fs::path folder : options_.model_folders) {
      if (name.empty() || IsFolder(options_.data_root / name)) break;
      const fs::path model = folder / name;
      if (Holds(folder, model) && IsFolder(model)) name = model;
    }
  };
  look_up(*spec.mutable_model());
  if (spec.teacher().has_model()) look_up(*spec.mutable_teacher()->mutable_model());
  RETURN_IF_ERROR(CompleteJob(spec, options_.data_root));
  RETURN_IF_ERROR(Check(spec));
  // With one name for each folder, the queue can tell that two jobs share one.
  std::error_code error;
  const std::string output = fs::weakly_canonical(spec.output_dir(), error);
  if (error) return FileError("find", spec.output_dir(), error.value());
  if (ToValidUtf8(output) != output) return InputError("output_dir leads to a name not in UTF-8");
  spec.set_output_dir(output);
  return spec;
}

absl::Status Admission::Check(const v1::JobSpec& spec) const {
  for (int i = 0; i < spec.rewards_size(); ++i) {
    RETURN_IF_ERROR(WithContext(CheckReward(spec.rewards(i)), absl::StrCat("rewards[", i, "]")));
  }
  // Tools, environments and agents are the user's code or servers, as rewards are.
  const auto check_code = [this](const char* name, const std::string& target) {
    v1::RewardSpec as_reward;
    as_reward.set_python(target);
    return target.empty() ? absl::OkStatus() : WithContext(CheckReward(as_reward), name);
  };
  for (const std::string& tool : spec.tools()) RETURN_IF_ERROR(check_code("tools", tool));
  RETURN_IF_ERROR(check_code("environment", spec.environment().python()));
  RETURN_IF_ERROR(check_code("agent", spec.agent().python()));
  if (spec.environment().has_grpc())
    RETURN_IF_ERROR(WithContext(CheckReward(ServerOf(spec.environment())), "environment"));
  RETURN_IF_ERROR(WithContext(CheckOutput(spec.output_dir()), "output_dir"));
  RETURN_IF_ERROR(WithContext(CheckModel(spec.model()), "model"));
  for (const std::string& path : spec.dataset().path()) {
    RETURN_IF_ERROR(WithContext(CheckRows(path), "dataset.path"));
  }
  for (const std::string& path : spec.eval().path()) {
    RETURN_IF_ERROR(WithContext(CheckRows(path), "eval.path"));
  }
  if (spec.teacher().has_model())
    RETURN_IF_ERROR(WithContext(CheckModel(spec.teacher().model()), "teacher.model"));
  // These need not exist yet, since a job ahead in the queue may make them.
  if (spec.has_chat_template())
    RETURN_IF_ERROR(WithContext(readable_.Check(spec.chat_template()), "chat_template"));
  if (spec.teacher().has_adapter())
    RETURN_IF_ERROR(WithContext(CheckInputFolder(spec.teacher().adapter()), "teacher.adapter"));
  if (!spec.lora().has_init_from()) return absl::OkStatus();
  return WithContext(CheckInputFolder(spec.lora().init_from()), "lora.init_from");
}

absl::Status Admission::CheckHub(const v1::JobSpec& spec,
                                 const std::function<bool()>& cancelled) const {
  if (options_.private_hub) return absl::OkStatus();
  const auto check = [&](const hub::Repository& repository) -> absl::Status {
    if (!hub::IsPlainName(repository.id, 2) ||
        (repository.kind == "model" && IsFolder(repository.id)))
      return absl::OkStatus();
    // A gate on a model stands for a licence, which the operator has accepted for the service.
    const auto must_open = [&](const std::string& file) {
      return repository.kind == "dataset" && IsDataFile(file);
    };
    const absl::StatusOr<bool> is_public = hub::IsPublic(repository, must_open, cancelled);
    RETURN_IF_ERROR(WithContext(is_public.status(), repository.kind + " " + repository.id));
    if (*is_public) return absl::OkStatus();
    return Denied(repository.id, " is no folder here, and no ", repository.kind,
                  " that the hub is known to give anyone. Check the name. For a private one, ",
                  "ask the operator for --allow-private-hub.");
  };
  for (const std::string& model : {spec.model(), spec.teacher().model()})
    RETURN_IF_ERROR(check({model}));
  for (const auto* paths : {&spec.dataset().path(), &spec.eval().path()}) {
    for (const std::string& path : *paths) RETURN_IF_ERROR(check({path, "dataset"}));
  }
  return absl::OkStatus();
}

absl::Status Admission::CheckInputFolder(const fs::path& folder) const {
  RETURN_IF_ERROR(readable_.Check(folder));
  // The links inside a model folder are the operator's own, as in a Hugging Face cache.
  return Holds(options_.data_root, folder) ? CheckLinksIn(folder, readable_) : absl::OkStatus();
}

absl::Status Admission::CheckModel(const std::string& model) const {
  if (fs::path(model).is_absolute()) {
    RETURN_IF_ERROR(CheckInputFolder(model));
    return IsFolder(model) ? absl::OkStatus() : InputError(model, " is not a folder");
  }
  if (options_.no_hub_models) {
    return Denied(model, " is no folder here, and this service does not use hub models");
  }
  // A folder of that name in the working directory would be loaded in place of the hub's model.
  return IsFolder(model) ? CheckInputFolder(model) : absl::OkStatus();
}

absl::Status Admission::CheckRows(const std::string& path) const {
  if (IsHubDataset(path)) {
    if (!options_.no_hub_models) return absl::OkStatus();
    return Denied(path, " is no folder here, and this service does not use the hub");
  }
  RETURN_IF_ERROR(readable_.Check(path));
  const bool is_glob = path.find_first_of("*?[{") != std::string::npos;
  if (is_glob || IsFile(path) || IsFolder(path)) return absl::OkStatus();
  return InputError(path, " does not exist. A submitted job's paths start at the data root.");
}

absl::Status Admission::CheckOutput(const fs::path& folder) const {
  if (home_ != options_.data_root && (!writable_.Check(folder).ok() || Holds(folder, home_)))
    return Denied("choose a folder inside your own, ", home_.string());
  RETURN_IF_ERROR(writable_.Check(folder));
  if (Holds(folder, options_.data_root)) return Denied("choose a folder inside the data root");
  std::vector<fs::path> reserved = {state_dir_};
  reserved.insert(reserved.end(), options_.model_folders.begin(), options_.model_folders.end());
  for (const fs::path& other : reserved) {
    // One that holds the whole data root cannot be kept apart from it.
    if (Holds(folder, other) || (Holds(other, folder) && !Holds(other, options_.data_root))) {
      return Denied(folder.string(), " overlaps a folder that jobs may not write to");
    }
  }
  if (IsFile(folder)) return InputError(folder.string(), " is a file");
  return CheckLinksIn(folder, PathPolicy({folder}));
}

absl::Status Admission::CheckReward(const v1::RewardSpec& reward) const {
  if (reward.has_builtin() || reward.has_episode()) return absl::OkStatus();
  if (reward.has_python()) {
    if (!options_.python_rewards) {
      return Denied("this service runs no Python rewards. Serve the function as a reward server, ",
                    "or ask the operator for --allow-python-rewards.");
    }
    if (!may_run_python_) {
      return Denied("Python code could read every user's files. Serve the function as a reward ",
                    "server, or ask the operator for python_rewards: true in the users file.");
    }
    const PythonTarget target = PythonTarget::Parse(reward.python());
    return target.is_file() ? readable_.Check(target.source) : absl::OkStatus();
  }
  for (const absl::string_view address :
       absl::StrSplit(reward.has_grpc() ? reward.grpc() : reward.http(), ',')) {
    const auto allows = [&](const std::string& entry) {
      return IsUrl(entry) ? entry == address : HostAndPort(entry) == HostAndPort(address);
    };
    if (std::ranges::any_of(options_.rewards, allows)) continue;
    return Denied(address, " is not on this service's list of reward servers. ",
                  "The operator adds it with --allow-reward.");
  }
  return absl::OkStatus();
}

}  // namespace cohort
