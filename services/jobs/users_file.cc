#include "services/jobs/users_file.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "job/file/document.h"
#include "runtime/base/files.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

constexpr int kMaxFileBytes = 1 << 20;
constexpr size_t kMaxUserBytes = 64;
constexpr size_t kLeastTokenBytes = 16;
constexpr absl::string_view kSettings[] = {"name",
                                           "role",
                                           "token",
                                           "certificate",
                                           "weight",
                                           "max_priority",
                                           "python_rewards",
                                           "max_running_jobs",
                                           "max_queued_jobs",
                                           "max_job_hours",
                                           "max_job_gib"};
constexpr auto kRereadAfter = std::chrono::milliseconds(500);

// A name is also that of a folder, and a label in Prometheus.
bool IsName(const std::string& name) {
  return !name.empty() && name.size() <= kMaxUserBytes && absl::ascii_isalnum(name[0]) &&
         std::ranges::all_of(
             name, [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("._@-", c); });
}

absl::StatusOr<double> NumberOf(const Node& value, double least, bool whole) {
  const double number = value.AsNumber().value_or(NAN);
  if (number >= least && number <= 1e9 && (!whole || number == std::floor(number))) return number;
  return InputError(value.key, " must be a ", whole ? "whole " : "", "number from ", least,
                    " to 1e9");
}

absl::Status SetField(const Node& value, User& user) {
  const std::string key = absl::AsciiStrToLower(value.key);
  // An unknown key may be a token, so it is not quoted.
  if (std::ranges::count(kSettings, key) == 0)
    return InputError("a user has only ", absl::StrJoin(kSettings, ", "), ", each as `key: value`");
  if (value.kind != Node::Kind::kScalar) return InputError(key, " needs a single value");
  if (key == "name") {
    user.name = value.text;
  } else if (key == "role") {
    constexpr std::array kRoles = {"user", "worker", "admin"};
    const auto role = std::ranges::find(kRoles, absl::AsciiStrToLower(value.text));
    if (role == kRoles.end()) return InputError("role must be user, worker or admin");
    user.role = static_cast<User::Role>(role - kRoles.begin());
  } else if (key == "token") {
    user.token = std::string(absl::StripAsciiWhitespace(value.text));
    if (user.token.starts_with('$') || user.token.find_first_of("{}<>") != std::string::npos)
      return InputError(
          "the token looks like a variable, and none is expanded here. Write its value.");
    if (user.token.size() < kLeastTokenBytes ||
        !std::ranges::all_of(user.token, absl::ascii_isgraph))
      return InputError("a token is one word of at least ", kLeastTokenBytes,
                        " ASCII characters. Make one with `openssl rand -hex 32`.");
  } else if (key == "certificate") {
    user.certificate = value.text;
  } else if (key == "python_rewards") {
    if (!value.AsBool()) return InputError("python_rewards must be true or false");
    user.python_rewards = *value.AsBool();
  } else if (key == "weight") {
    ASSIGN_OR_RETURN(user.weight, NumberOf(value, 0.001, /*whole=*/false));
  } else if (key == "max_priority") {
    ASSIGN_OR_RETURN(user.max_priority, NumberOf(value, 0, /*whole=*/true));
  } else if (key == "max_running_jobs" || key == "max_queued_jobs") {
    ASSIGN_OR_RETURN((key == "max_running_jobs" ? user.max_running_jobs : user.max_queued_jobs),
                     NumberOf(value, 0, /*whole=*/true));
  } else {
    ASSIGN_OR_RETURN((key == "max_job_hours" ? user.max_job_hours : user.max_job_gib),
                     NumberOf(value, 0, /*whole=*/false));
  }
  return absl::OkStatus();
}

absl::Status CheckUser(const User& user, std::set<std::string>& taken) {
  if (!IsName(user.name))
    return InputError("a user needs a name of up to ", kMaxUserBytes,
                      " letters, digits and . _ @ -");
  if (user.name == User().name && !user.is_admin())
    return InputError("the name admin owns the jobs of the service's own token. Choose another.");
  if (user.token.empty() && user.certificate.empty())
    return InputError(user.name, " needs a token or a certificate");
  for (const auto& [kind, value] : {std::pair("name", absl::AsciiStrToLower(user.name)),
                                    {"token", user.token},
                                    {"certificate", user.certificate}}) {
    if (!value.empty() && !taken.insert(absl::StrCat(kind, " ", value)).second)
      return InputError(user.name, " has the same ", kind, " as an earlier user");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<User>> ParseUsers(absl::string_view bytes, absl::string_view name,
                                             absl::string_view admins_token) {
  ASSIGN_OR_RETURN(const Node document, ParseDocument(bytes, name));
  const std::vector<Node>& top = document.children;
  if (top.size() != 1 || !absl::EqualsIgnoreCase(top[0].key, "users") ||
      (top[0].kind != Node::Kind::kList && top[0].kind != Node::Kind::kNull))
    return InputError(name, " must have one key, users, with a list");
  const auto at = [&](const Node& node) { return absl::StrCat(name, " line ", node.line); };
  std::vector<User> users;
  std::set<std::string> taken;
  for (const Node& entry : top[0].children) {
    if (entry.kind == Node::Kind::kNull) continue;
    User& user = users.emplace_back(User{.name = "", .role = User::kUser});
    for (const Node& value : entry.children)
      RETURN_IF_ERROR(WithContext(SetField(value, user), at(value)));
    RETURN_IF_ERROR(WithContext(CheckUser(user, taken), at(entry)));
    if (!user.token.empty() && user.token == admins_token && !user.is_admin()) {
      return InputError(
          at(entry), ": ", user.name,
          " has the service's own token, which makes anyone an admin. Give them another.");
    }
  }
  return users;
}

absl::StatusOr<std::shared_ptr<UsersFile>> UsersFile::Open(const fs::path& path,
                                                           std::string admins_token) {
  auto file = std::make_shared<UsersFile>();
  file->path_ = path;
  file->admins_token_ = std::move(admins_token);
  const absl::MutexLock lock(&file->mutex_);
  RETURN_IF_ERROR(file->Read());
  return file;
}

absl::Status UsersFile::Read() {
  read_at_ = std::chrono::steady_clock::now();
  ASSIGN_OR_RETURN(std::string bytes, ReadFile(path_, kMaxFileBytes));
  if (users_ != nullptr && bytes == bytes_) return absl::OkStatus();
  ASSIGN_OR_RETURN(std::vector<User> users, ParseUsers(bytes, path_.string(), admins_token_));
  LogInfo("read ", Counted(std::ssize(users), "user"), " from ", path_.string());
  users_ = std::make_shared<const std::vector<User>>(std::move(users));
  bytes_ = std::move(bytes);
  return absl::OkStatus();
}

std::shared_ptr<const std::vector<User>> UsersFile::Get() {
  const absl::MutexLock lock(&mutex_);
  if (std::chrono::steady_clock::now() - read_at_ < kRereadAfter) return users_;
  const absl::Status status = Read();
  if (std::exchange(last_error_, status) != status && !status.ok())
    LogError(status.message(), "; the users stay as they were");
  return users_;
}

}  // namespace cohort
