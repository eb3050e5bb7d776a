#pragma once

#include <functional>
#include <map>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "cohort/v1/rollout.pb.h"
#include "rollout/worker/decode_loop.h"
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
  // Both are called on the run's threads, or the loop's.
  struct Output {
    std::function<void(v1::WorkerMessage)> send;
    std::function<void(const absl::Status&)> fail;
  };

  // `loop` must outlive the run.
  static absl::StatusOr<std::unique_ptr<RolloutRun>> Start(uint64_t id, DecodeLoop& loop,
                                                           const JobDevice::Loaded& loaded,
                                                           const v1::StartRollout& start,
                                                           Output output);
  ~RolloutRun();

  // An empty buffer of the adapter's size, on the model's device.
  at::Tensor NewStagingBuffer() const;
  // The groups start together, which keeps batches, and so their rounding, reproducible.
  void Assign(v1::Assignments assignments);
  // Gives back those of the groups that have not started.
  void Recall(v1::GroupIds groups);
  void SetWeight(double weight);

  int capacity() const { return capacity_; }

 private:
  RolloutRun(uint64_t id, DecodeLoop& loop, const JobDevice::Loaded& loaded,
             const v1::JobSpec& spec, Output output);

  absl::Status Prepare(v1::Assignments& assignments);
  void Report(const Engine& engine);
  void Score(v1::Group group);
  void Deliver(v1::Group group);
  absl::Status StartEpisodes(const v1::StartRollout& start);

  const uint64_t id_;
  DecodeLoop& loop_;
  const std::shared_ptr<const Model> model_;
  const v1::JobSpec spec_;
  const Output output_;
  const int64_t adapter_size_;
  const int two_batches_;  // In groups.
  int capacity_ = 0;
  // These two belong to the loop's thread.
  int64_t received_ = 0;
  v1::Backlog reported_;

  absl::Mutex mutex_;
  std::map<uint64_t, v1::Assignment> unscored_ ABSL_GUARDED_BY(mutex_);
  v1::Usage used_ ABSL_GUARDED_BY(mutex_), told_ ABSL_GUARDED_BY(mutex_);

  // Each stage ends before the one that it feeds.
  std::unique_ptr<Scorer> scorer_;
  ThreadPool detokenizer_{1};
  std::unique_ptr<EpisodeRunner> episodes_;  // Null for a job of single turns.
  ThreadPool image_decoders_;
  ThreadPool intake_{1};
};

}  // namespace cohort
