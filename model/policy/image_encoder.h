#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "model/vision/vision_tower.h"

namespace cohort {

// The tower, and its results for the latest images. Unless an adapter covers it, they serve the
// learner after the sampler, a prompt that was preempted, and a step's later iterations.
// Thread-safe.
class ImageEncoder {
 public:
  explicit ImageEncoder(std::unique_ptr<VisionTower> tower);
  ~ImageEncoder();

  // Forgets all results, and keeps at most this many bytes of them from now on.
  void Reset(int64_t capacity);

  // The tower's features, ready on the calling thread's stream. Images with one key have the same
  // pixels. `adapter` may be null.
  std::vector<at::Tensor> Encode(uint64_t key, const ImageView& image,
                                 const AdapterWeights* adapter);

  const VisionTower& tower() const { return *tower_; }

 private:
  struct Entry;

  std::shared_ptr<const Entry> Find(uint64_t key);
  void Keep(std::shared_ptr<const Entry> entry);

  const std::unique_ptr<VisionTower> tower_;
  absl::Mutex mutex_;
  int64_t capacity_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // The oldest goes first, however lately it was used: the learner is the last to need it.
  std::deque<std::shared_ptr<const Entry>> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort
