#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace cohort {

// Where the learners and workers on one machine show that they are computing, so that each can use
// the CPUs that the others leave idle. It lies in memory that they share, and has no lock.
class CpuBoard {
 public:
  // A thread still counts as computing for so long after an op, which spans the gaps between ops.
  static constexpr absl::Duration kPause = absl::Milliseconds(10);

  explicit CpuBoard(int cpus) : cpus_(cpus) {}

  // Each computing thread takes one.
  int TakePlace() { return static_cast<int>(places_++ % kPlaces); }
  // Returns how many threads the op that begins should use.
  int Begin(int place, absl::Time now);
  void End(int place, absl::Time now);

  // A new board that processes of this user can join by its number. It goes with the last of them.
  // Nothing if the system gives no shared memory.
  static std::optional<int> Create(int cpus);
  static absl::Status Join(int number);
  // The one that this process has joined, or null.
  static CpuBoard* Joined();

 private:
  static constexpr uint32_t kPlaces = 256;

  const int cpus_;
  std::atomic<uint32_t> places_ = 0;
  std::array<std::atomic<int64_t>, kPlaces> busy_until_ = {};  // In nanoseconds.
};

}  // namespace cohort
