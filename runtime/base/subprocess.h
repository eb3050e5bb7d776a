#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace cohort {

// A child process in a process group of its own, so that Ctrl-C reaches only the parent. It is
// killed when the thread that started it ends, or this object does. Not thread-safe.
class Subprocess {
 public:
  struct Options {
    std::vector<std::string> arguments;              // The first is looked up on PATH.
    std::map<std::string, std::string> environment;  // Added to this process's.
    // Descriptors for the child's output, or -1 for this process's own.
    int stdout_fd = -1;
    int stderr_fd = -1;
  };

  // While this lives, `fd` stands for the process's own standard error in the children that this
  // thread starts.
  class ErrorsTo {
   public:
    explicit ErrorsTo(int fd);
    ErrorsTo(const ErrorsTo&) = delete;
    ~ErrorsTo();

   private:
    const int before_;
  };

  static absl::StatusOr<std::unique_ptr<Subprocess>> Start(const Options& options);
  ~Subprocess();

  // The exit code, or 128 plus the signal. Empty if the child still runs after `timeout`.
  std::optional<int> Wait(absl::Duration timeout);
  // Sends SIGTERM, and SIGKILL to the whole group after `grace`.
  void Stop(absl::Duration grace);

  pid_t pid() const { return pid_; }

 private:
  explicit Subprocess(pid_t pid) : pid_(pid) {}

  const pid_t pid_;
  std::optional<int> exit_code_;
};

}  // namespace cohort
