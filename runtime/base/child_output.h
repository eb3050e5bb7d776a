#pragma once

#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace cohort {

// A pipe for child processes to print to. It is read all the time, so that none of them waits.
// Thread-safe.
class ChildOutput {
 public:
  static absl::StatusOr<std::unique_ptr<ChildOutput>> Open();
  ~ChildOutput();

  int fd() const { return write_fd_; }
  // What has come since the last call, as valid UTF-8. Of much, only the two ends.
  std::string Take();

 private:
  ChildOutput(int read_fd, int write_fd);

  void Drain() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int read_fd_, write_fd_;
  absl::Mutex mutex_;
  std::string text_ ABSL_GUARDED_BY(mutex_);
  std::jthread reader_;
};

}  // namespace cohort
