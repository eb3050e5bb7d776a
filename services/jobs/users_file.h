#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/rpc/user.h"

namespace cohort {

// docs/users.md has the format. No error quotes a token.
absl::StatusOr<std::vector<User>> ParseUsers(absl::string_view bytes, absl::string_view name);

// The users in a file, which may change while the service runs. Thread-safe.
class UsersFile {
 public:
  static absl::StatusOr<std::shared_ptr<UsersFile>> Open(const std::filesystem::path& path);

  // As of at most half a second ago. A change that cannot be read is logged, and not applied.
  std::shared_ptr<const std::vector<User>> Get();

 private:
  absl::Status Read();

  std::mutex mutex_;  // Guards all that follows.
  std::filesystem::path path_;
  std::chrono::steady_clock::time_point read_at_;
  std::string bytes_;
  absl::Status last_error_;
  std::shared_ptr<const std::vector<User>> users_;
};

}  // namespace cohort
