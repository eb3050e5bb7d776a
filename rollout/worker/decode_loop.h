#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "job/device/job_device.h"
#include "rollout/engine/engine.h"
#include "rollout/worker/shard_line.h"

namespace cohort {

// The thread that runs a worker's engine, for all the jobs that share it. Thread-safe.
class DecodeLoop {
 public:
  using Command = std::function<absl::Status(Engine&)>;

  struct Job {
    v1::JobSpec spec;
    bool joined = false;  // As in its plan.
    std::shared_ptr<PromptCache> prompts;
    // These are called on the loop's thread. After `fail`, nothing more is sampled for the job.
    std::function<void(const Engine&)> stepped;
    std::function<void(v1::Group)> sampled;
    std::function<void(const absl::Status&)> fail;
  };

  // `device` must outlive the loop. A shard has a `line` and one job, and unless it is the first
  // only follows.
  DecodeLoop(JobDevice& device, const JobDevice::Loaded& loaded, std::optional<ShardLine> line);
  ~DecodeLoop();

  // Fails if the loop has ended.
  absl::Status Add(uint64_t id, Job job);
  // Returns once the job's functions are no longer called, and its memory is free.
  void Remove(uint64_t id);
  // The commands run between the same two decode steps.
  void Post(uint64_t id, std::vector<Command> commands);
  // The swap comes between two decode steps, and before any command that is posted after this.
  void StageAdapter(uint64_t id, at::Tensor flat, int version);

  // Ends the decoding, and returns whether it did end in time. A shard may wait for a lost one. If
  // `orderly`, one that follows does so until the first has stopped.
  bool Stop(bool orderly, absl::Duration timeout);
  // Runs `work` while the device does no decoding.
  absl::Status WhilePaused(absl::Duration timeout, const std::function<absl::Status()>& work);

  uint64_t engine() const { return engine_; }
  bool ended() const;
  v1::WorkerStatus status() const;

 private:
  // What other threads have asked for a job since the last step.
  struct Requests {
    std::optional<Job> added;
    at::Tensor adapter;
    int version = 0;
    std::vector<Command> commands;
    bool removed = false;
  };
  using Turn = std::unique_lock<DeviceTurn>;

  absl::Status RunEngine();
  absl::Status Decode(Engine& engine, Turn& turn);
  absl::Status Follow(Engine& engine, Turn& turn);
  // Nothing once the loop should end.
  std::optional<std::map<uint64_t, Requests>> AwaitWork(const Engine& engine, bool holds_turn);
  void Serve(Engine& engine, uint64_t id, Requests& requests);
  void Drop(Engine& engine, uint64_t id, const absl::Status& cause);
  void TakeTurn(Turn& turn);
  bool MustYield(const Scheduler& scheduler);

  JobDevice& device_;
  const std::shared_ptr<const Model> model_;
  const MemoryPlan plan_;
  const uint64_t engine_;
  // These three belong to the thread.
  std::optional<ShardLine> line_;
  std::map<uint64_t, Job> jobs_;
  int64_t unopposed_progress_ = 0;  // The scheduler's, when last no learner waited for the turn.

  mutable absl::Mutex mutex_;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;  // Closing waits for the first shard.
  bool paused_ ABSL_GUARDED_BY(mutex_) = false;
  bool stepping_ ABSL_GUARDED_BY(mutex_) = false;
  bool refusing_ ABSL_GUARDED_BY(mutex_) = false;  // The engine is gone.
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<uint64_t, Requests> requests_ ABSL_GUARDED_BY(mutex_);
  std::set<uint64_t> present_ ABSL_GUARDED_BY(mutex_);
  v1::WorkerStatus status_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace cohort
