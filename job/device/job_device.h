#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "cohort/v1/rank.pb.h"
#include "job/memory/memory_plan.h"
#include "model/policy/model.h"

namespace cohort {

// A process's device, made ready for one job after another. Thread-safe.
class JobDevice {
 public:
  struct Options {
    at::Device device = at::kCPU;
    bool learns = true;
    bool generates = true;
    bool colocated = false;
    bool networked = false;
    int64_t most_tensor_bytes = 0;  // On a GPU. 0 is no limit.
  };

  struct Loaded {
    std::shared_ptr<const Model> model;
    MemoryPlan plan;
    std::shared_ptr<const Model> teacher;  // Null unless a teacher has weights of its own.
  };

  explicit JobDevice(const Options& options);

  const Options& options() const { return options_; }
  at::Device device() const { return options_.device; }

  // Plans the memory and checks the kernels, and only then downloads and loads the weights. They
  // are ready on every stream when this returns. The row sizes must cover every prompt of the job.
  // A job that is split needs `shards`, all of which call this together.
  absl::StatusOr<Loaded> LoadForLearner(const v1::StartLearning& start,
                                        const std::function<bool()>& cancelled,
                                        const std::optional<ShardGroup::Meeting>& shards);
  // In a learner's process, this is what the learner has loaded.
  absl::StatusOr<Loaded> LoadForWorker(const v1::JobSpec& spec, const v1::RowSizes& rows,
                                       const std::function<bool()>& cancelled,
                                       const std::optional<ShardGroup::Meeting>& shards = {});
  // Once a worker of its own no longer runs the model, so that its other shards stop too.
  void LeaveShards();

  // The learner's adapter, which a worker in its process reads between two updates.
  void ShareAdapter(at::Tensor flat);
  at::Tensor shared_adapter() const;
  // Where the plan takes turns, whoever has the spare memory holds this.
  std::mutex& turn() { return turn_; }

 private:
  absl::Status EndLastJob() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Loaded> Load(const v1::StartLearning& start,
                              const std::function<bool()>& cancelled,
                              const std::optional<ShardGroup::Meeting>& shards)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // What this process can reach of its device's memory, BytesBesideTensors included.
  int64_t ReachableBytes(int shards) const;
  // Shards must make the same plan, so each takes the least memory and the costliest kind.
  absl::Status Agree(ProcessKind& kind, int64_t& bytes);

  const Options options_;
  const ProcessKind kind_;
  const int64_t first_gpu_bytes_;  // What the GPU had for this process before any job.
  const std::shared_ptr<ShardGroup> shards_ = std::make_shared<ShardGroup>();
  std::mutex turn_;
  absl::Mutex mutex_;
  ModelCache models_;
  Loaded loaded_ ABSL_GUARDED_BY(mutex_);
  mutable absl::Mutex adapter_mutex_;
  at::Tensor adapter_ ABSL_GUARDED_BY(adapter_mutex_);
};

}  // namespace cohort
