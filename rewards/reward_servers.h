#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"
#include "cohort/v1/prompt.pb.h"
#include "rewards/remote/python_server.h"

namespace cohort {

// Gets a job's rewards ready, on the leader and before the model loads: starts a server for each
// Python reward and one for Python tools, environments or agents, reads the tokens, and makes sure
// that every other server answers.
class RewardServers {
 public:
  struct Options {
    // The user's interpreter. If it is empty, COHORT_PYTHON, or else the python3 on the path.
    std::string python;
    // How the workers reach this machine, and where Python rewards listen if not there. These
    // always ask for a secret that only spec() holds, and beyond loopback they use TLS.
    std::string advertise_host = "127.0.0.1";
    std::string listen_host;
    // Polled while waiting. Once it is true, Start ends with kCancelled.
    std::function<bool()> cancelled = [] { return false; };
  };

  static absl::StatusOr<std::unique_ptr<RewardServers>> Start(const v1::JobSpec& job,
                                                              const Options& options);
  // Stops the Python servers.
  ~RewardServers();

  // The job for the workers, with all Python code replaced by its address, and with the tools'
  // schemas. It holds secrets: never save or log it.
  const v1::JobSpec& spec() const { return spec_; }

  // As CheckRewardColumns, and also for the columns that Python functions need. Thread-safe.
  absl::Status CheckRow(const v1::Prompt& prompt) const;
  // Of each Python reward's source files, by the reward's name, and of the episodes' under "".
  std::map<std::string, uint64_t> CodeChecksums() const;

 private:
  struct Place;

  RewardServers();

  // Starts the server of the job's Python tools, environment or agent, and points the job at it.
  absl::Status StartEpisodes(const Place& place, const std::function<bool()>& cancelled);
  absl::Status DescribeEnvironment(const std::function<bool()>& cancelled);

  v1::JobSpec spec_;
  std::vector<std::unique_ptr<PythonServer>> python_servers_;
  std::map<std::string, PythonServer::Function> functions_;
};

}  // namespace cohort
