#pragma once

#include <functional>
#include <optional>
#include <string>

#include "rollout/worker/options.h"
#include "rollout/worker/serve_runs.h"
#include "rollout/worker/shared_loop.h"

namespace cohort {

// A rollout worker: stays connected to the leader and takes part in each of its jobs.
class Worker {
 public:
  // `device` must outlive the worker. A learner in this process shares its weights through it.
  Worker(WorkerOptions options, JobDevice& device)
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

  const WorkerOptions options_;
  JobDevice& device_;
  SharedLoop loop_;
  WorkerState state_;
};

}  // namespace cohort
