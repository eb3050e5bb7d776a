#pragma once

#include <cstdint>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "cohort/v1/prompt.pb.h"

namespace cohort {

// Counts the held-out rows whose prompt and images are also a training row's. Thread-safe.
class Overlap {
 public:
  // All held-out rows come before the first training row.
  void AddHeldOut(const v1::Prompt& prompt);
  void AddTraining(const v1::Prompt& prompt);

  int64_t count() const;
  // Empty if there are none.
  std::string Warning() const;

 private:
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, int64_t> unmatched_ ABSL_GUARDED_BY(mutex_);  // Rows by their key.
  int64_t held_out_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t count_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace cohort
