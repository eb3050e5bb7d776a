#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/subprocess.h"

namespace cohort {

namespace v1 {
class RewardSpec;
}

// The child process that serves one Python reward: python/'s cohort.reward_server.
class PythonServer {
 public:
  struct Options {
    std::string python;
    std::string listen_host;
    std::string token;
  };

  // Returns before the function has been imported, so that several can load at once.
  static absl::StatusOr<std::unique_ptr<PythonServer>> Start(const v1::RewardSpec& spec,
                                                             const Options& options);
  ~PythonServer();

  // Waits until the server listens.
  absl::StatusOr<int> AwaitPort(const std::function<bool()>& cancelled);

 private:
  PythonServer() = default;

  absl::Status ExplainExit();

  std::string python_;
  int output_fd_ = -1;
  std::unique_ptr<Subprocess> process_;
};

}  // namespace cohort
