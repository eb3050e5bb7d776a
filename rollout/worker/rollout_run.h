#pragma once

#include <functional>
#include <map>
#include <memory>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "cohort/v1/rollout.pb.h"
#include "job/device/job_device.h"
#include "rollout/engine/engine.h"
#include "rollout/worker/shard_line.h"
#include "runtime/base/thread_pool.h"

namespace cohort {

class EpisodeRunner;
class Scorer;

// A worker's part in one run of a job. A group passes through three stages, each on threads of its
// own, so that decoding never waits for the others: its images are decoded, its completions are
// sampled, and they are scored. Episodes go back and forth between the engine and their
// environments. Thread-safe.
class RolloutRun {
 public:
  // Both are called on the run's threads. After `fail`, nothing more is sampled.
  struct Output {
    std::function<void(v1::WorkerMessage)> send;
    std::function<void(const absl::Status&)> fail;
  };

  // `device` must outlive the run. A shard has a `line`, and unless it is the first only follows.
  static absl::StatusOr<std::unique_ptr<RolloutRun>> Start(JobDevice& device,
                                                           const JobDevice::Loaded& loaded,
                                                           const v1::StartRollout& start,
                                                           std::optional<ShardLine> line,
                                                           Output output);
  ~RolloutRun();

  // Ends the decoding, and returns whether it did end in time. A shard may wait for a lost one. If
  // `orderly`, one that follows does so until the first has stopped.
  bool Stop(bool orderly, absl::Duration timeout);
  // Runs `work` while the device does no decoding.
  absl::Status WhilePaused(absl::Duration timeout, const std::function<absl::Status()>& work);

  // An empty buffer of the adapter's size, on the model's device.
  at::Tensor NewStagingBuffer() const;
  // The swap comes between two decode steps, and before any group that is assigned after this.
  void StageAdapter(at::Tensor flat, int version);
  // The groups start together, which keeps batches, and so their rounding, reproducible.
  void Assign(v1::Assignments assignments);
  // Gives back those of the groups that have not started.
  void Recall(v1::GroupIds groups);

  bool takes_turns() const { return plan_.takes_turns; }
  int capacity() const { return capacity_; }
  v1::WorkerStatus status() const;

 private:
  using Command = std::function<absl::Status(Engine&)>;

  struct Staged {
    at::Tensor flat;
    int version = 0;
  };

  RolloutRun(JobDevice& device, const JobDevice::Loaded& loaded, const v1::JobSpec& spec,
             Output output);

  absl::Status Prepare(v1::Assignments& assignments);
  void Post(Command command);
  absl::Status RunEngine();
  absl::Status Decode(Engine& engine, std::unique_lock<std::mutex>& turn);
  absl::Status Follow(Engine& engine, std::unique_lock<std::mutex>& turn);
  void Report(const Engine& engine);
  void Score(v1::Group group);
  void Deliver(v1::Group group) const;
  absl::Status StartEpisodes(const v1::StartRollout& start);

  JobDevice& device_;
  const std::shared_ptr<const Model> model_;
  const MemoryPlan plan_;
  const v1::JobSpec spec_;
  const Output output_;
  const int64_t adapter_size_;
  int capacity_ = 0;
  // These three belong to the thread that decodes.
  std::optional<ShardLine> line_;
  int64_t received_ = 0;
  v1::Backlog reported_;

  mutable absl::Mutex mutex_;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;  // Closing waits for the first shard.
  bool paused_ ABSL_GUARDED_BY(mutex_) = false;
  bool stepping_ ABSL_GUARDED_BY(mutex_) = false;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  Staged staged_ ABSL_GUARDED_BY(mutex_);
  std::vector<Command> commands_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, v1::Assignment> unscored_ ABSL_GUARDED_BY(mutex_);
  v1::WorkerStatus status_ ABSL_GUARDED_BY(mutex_);

  // Each stage ends before the one that it feeds.
  std::unique_ptr<Scorer> scorer_;
  ThreadPool detokenizer_{1};
  std::jthread decoder_;
  std::unique_ptr<EpisodeRunner> episodes_;  // Null for a job of single turns.
  ThreadPool image_decoders_;
  ThreadPool intake_{1};
};

}  // namespace cohort
