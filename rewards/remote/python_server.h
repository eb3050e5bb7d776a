#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/subprocess.h"
#include "runtime/rpc/certificate.h"

namespace cohort {

// The user's interpreter: `given`, or else COHORT_PYTHON, or else the python3 on the path.
std::string ChoosePython(const std::string& given);

// The command that installs Cohort's package in it.
std::string InstallCommand(const std::string& python);

// The child process that serves one Python reward, or a job's episodes: python/'s
// cohort.reward_server.
class PythonServer {
 public:
  struct Options {
    std::string python;
    std::string listen_host;
    std::string token;
    Certificate tls;  // Empty for plain text.
  };

  struct Code {
    std::string target;  // For episodes, the JSON that the server's --episodes takes.
    int processes = 0;
    double timeout_seconds = 0;
    bool episodes = false;
  };

  // What the server says of its function once that is loaded.
  struct Function {
    int port = 0;
    // A row needs one column of each list, given as dotted paths.
    std::vector<std::vector<std::string>> needs;
    bool takes_images = false;
    bool needs_images = false;
    uint64_t code_checksum = 0;
    std::map<std::string, Function> rewards;  // By name: those that run beside environments.
  };

  // Returns before the function has been imported, so that several can load at once.
  static absl::StatusOr<std::unique_ptr<PythonServer>> Start(const Code& code,
                                                             const Options& options);
  ~PythonServer();

  // Waits until the server listens.
  absl::StatusOr<Function> Await(const std::function<bool()>& cancelled);

 private:
  PythonServer() = default;

  absl::Status ExplainExit();

  std::string python_;
  int output_fd_ = -1;
  std::unique_ptr<Subprocess> process_;
};

}  // namespace cohort
