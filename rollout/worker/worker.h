#pragma once

#include <functional>
#include <optional>
#include <string>

#include "rollout/worker/serve_runs.h"
#include "rollout/worker/shared_loop.h"
#include "runtime/rpc/access.h"

namespace cohort {

// A rollout worker: stays connected to the leader and takes part in each of its jobs.
class Worker {
 public:
  struct Options {
    std::string learner;  // HOST:PORT
    ClientAccess access;
    std::string name;
    std::string advertise_host;  // Empty takes the interface that leads to the learner.
    std::optional<int> rank;     // Of a learner in this process.
    double speed = 1;
    absl::Duration peer_timeout = absl::Seconds(30);
    absl::Duration shard_timeout = absl::Minutes(5);
    // Ends the process, when a thread is stuck in a sum with a lost shard.
    std::function<void(const absl::Status&)> exit_at_once;
    bool log_connections = true;
  };

  // `device` must outlive the worker. A learner in this process shares its weights through it.
  Worker(Options options, JobDevice& device)
      : options_(std::move(options)), device_(device), loop_(device) {}

  // Connects again whenever the stream breaks. Returns once asked to stop, with the reason why
  // the leader refuses this worker, or with a fault of the GPU that only a new process clears.
  absl::Status Run(const std::function<bool()>& stop_requested);

  // Thread-safe.
  v1::ClusterStatus status() const { return state_.status(); }

 private:
  v1::WorkerMessage Hello() const;
  v1::WorkerMessage Heartbeat();
  // Returns whether the leader was ever heard.
  bool Serve(LeaderStream& stream, const std::function<bool()>& stop_requested);

  const Options options_;
  JobDevice& device_;
  SharedLoop loop_;
  WorkerState state_;
};

}  // namespace cohort
