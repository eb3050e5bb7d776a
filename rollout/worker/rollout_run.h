#pragma once

#include <functional>
#include <map>
#include <memory>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "cohort/v1/rollout.pb.h"
#include "rollout/engine/engine.h"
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
    std::function<void(v1::Group)> deliver;
    std::function<void(const absl::Status&)> fail;
  };

  static absl::StatusOr<std::unique_ptr<RolloutRun>> Start(std::shared_ptr<const Model> model,
                                                           const v1::StartRollout& start,
                                                           const MemoryPlan& plan, Output output);
  ~RolloutRun();

  // An empty buffer of the adapter's size, on the model's device.
  at::Tensor NewStagingBuffer() const;
  // The swap comes between two decode steps, and before any group that is assigned after this.
  void StageAdapter(at::Tensor flat, int version);
  // The groups start together, which keeps batches, and so their rounding, reproducible.
  void Assign(v1::Assignments assignments);

  int capacity() const { return capacity_; }
  v1::WorkerStatus status() const;

 private:
  using Command = std::function<absl::Status(Engine&)>;

  struct Staged {
    at::Tensor flat;
    int version = 0;
  };

  RolloutRun(std::shared_ptr<const Model> model, const v1::JobSpec& spec, Output output);

  absl::Status Prepare(v1::Assignments& assignments);
  absl::Status Decode(const MemoryPlan& plan);
  void Score(v1::Group group);
  absl::Status StartEpisodes(const v1::StartRollout& start);

  const std::shared_ptr<const Model> model_;
  const v1::JobSpec spec_;
  const Output output_;
  const int64_t adapter_size_;
  int capacity_ = 0;

  mutable absl::Mutex mutex_;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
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
