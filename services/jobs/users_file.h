#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "runtime/rpc/user.h"

namespace cohort {

// docs/users.md has the format. No error quotes a token.
absl::StatusOr<std::vector<User>> ParseUsers(absl::string_view bytes, absl::string_view name,
                                             absl::string_view admins_token = "");

// The users in a file, which may change while the service runs. Thread-safe.
class UsersFile {
 public:
  static absl::StatusOr<std::shared_ptr<UsersFile>> Open(const std::filesystem::path& path,
                                                         std::string admins_token);

  // As of at most half a second ago. A change that cannot be read is logged, and not applied.
  std::shared_ptr<const std::vector<User>> Get();

 private:
  absl::Status Read() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::filesystem::path path_;
  std::string admins_token_;
  absl::Mutex mutex_;
  std::chrono::steady_clock::time_point read_at_ ABSL_GUARDED_BY(mutex_);
  std::string bytes_ ABSL_GUARDED_BY(mutex_);
  absl::Status last_error_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const std::vector<User>> users_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort
