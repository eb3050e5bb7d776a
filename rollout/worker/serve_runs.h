#pragma once

#include <functional>
#include <memory>

#include "cohort/v1/rollout.pb.h"
#include "rollout/worker/worker_state.h"
#include "runtime/rpc/live_stream.h"

namespace cohort {

using LeaderStream = LiveStream<v1::LeaderMessage, v1::WorkerMessage>;

// A worker's part in one run. Only its destructor, which waits for the run's end, may block.
class WorkerRun {
 public:
  virtual ~WorkerRun() = default;

  virtual void Obey(v1::LeaderMessage message) = 0;
  // It is `orderly` if the leader has ended the run, so all shards are there.
  virtual void End(bool orderly) = 0;

  virtual bool loading() const = 0;
  virtual bool is_over() const = 0;
};

struct RunHooks {
  std::function<std::unique_ptr<WorkerRun>(uint64_t id, v1::StartRollout)> begin;
  std::function<bool()> stop_requested;
  std::function<void()> on_first_message;
};

// Passes each of the leader's messages to its run, until the stream ends or the worker is to stop.
// No run outlives the call.
void ServeRuns(LeaderStream& stream, WorkerState& state, const RunHooks& hooks);

}  // namespace cohort
