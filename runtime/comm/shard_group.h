#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/comm/collective.h"

namespace cohort {

// The processes that hold one copy of a model between them. All of them make the same calls in the
// same order, each from one thread at a time. Until it has joined others, a process is alone.
class ShardGroup {
 public:
  struct Meeting {
    Rendezvous rendezvous;
    Collective::Options place;
  };

  absl::Status Join(const Meeting& meeting);
  // The others' calls then fail, or on a GPU wait until their deadline.
  void Leave();

  int index() const { return index_; }
  int count() const { return count_; }

  // Each shard's number. This takes no device.
  absl::StatusOr<std::vector<int64_t>> Exchange(int64_t number);

  // These throw if a shard is lost. The sum has the same bits in every shard, and takes the place
  // of a contiguous `part`. A CUDA graph can capture it.
  at::Tensor Sum(const at::Tensor& part) const;
  // Whether `own` holds in any shard. It waits for the device of `options`.
  bool Any(bool own, const at::TensorOptions& options) const;
  // Each shard's tensor, along a new first dimension.
  at::Tensor Stack(const at::Tensor& own) const;
  void BroadcastFromFirst(const at::Tensor& tensor) const;

 private:
  void Check(const absl::Status& status) const;

  int index_ = 0;
  int count_ = 1;
  int exchanges_ = 0;
  std::optional<Rendezvous> rendezvous_;
  std::unique_ptr<Collective> collective_;
};

}  // namespace cohort
