#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "cohort/v1/rank.pb.h"
#include "job/device/device_turn.h"
#include "job/device/winners.h"
#include "job/memory/memory_plan.h"
#include "model/policy/prompt_cache.h"

namespace cohort {

struct KernelContest;

// A process's device, and the jobs that have memory on it, which share one base model. Thread-safe.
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
    std::shared_ptr<void> hold;  // The job's memory counts as taken while a copy of this lives.
    std::shared_ptr<const Model> model;
    MemoryPlan plan;
    std::shared_ptr<const Model> teacher;  // Null unless a teacher has weights of its own.
    uint64_t engine = 0;                   // The same for jobs that must decode together.
    std::shared_ptr<PromptCache> prompts;  // Null unless the plan keeps prompts' products.
    KernelWinners kernel_winners;
  };

  explicit JobDevice(const Options& options);

  const Options& options() const { return options_; }
  at::Device device() const { return options_.device; }

  // Plans the memory, checks and chooses the kernels, and only then downloads and loads the
  // weights. They are ready on every stream when this returns. The row sizes must cover every
  // prompt of the job. A job that is split needs `shards`, all of which call this together. One
  // that cannot join those that are here gets NoRoom.
  absl::StatusOr<Loaded> Load(uint64_t job, const v1::StartLearning& start,
                              const std::function<bool()>& cancelled,
                              const std::optional<ShardGroup::Meeting>& shards);
  // In a learner's process, this is what the learner has loaded.
  absl::StatusOr<Loaded> LoadForWorker(uint64_t job, const v1::StartRollout& start,
                                       const std::function<bool()>& cancelled,
                                       const std::optional<ShardGroup::Meeting>& shards = {});
  // The job has ended, so the next to load waits for its memory. Does not block.
  void Retire(uint64_t job);
  // Once a worker of its own no longer runs the model, so that its other shards stop too.
  void LeaveShards();

  // The learner's adapter, which a worker in its process reads between two updates.
  void ShareAdapter(uint64_t job, at::Tensor flat);
  at::Tensor shared_adapter(uint64_t job) const;
  // Where a plan takes turns, whoever has the spare memory holds `turn`.
  bool takes_turns() const;
  bool keeps_cache() const;
  DeviceTurn& turn() { return turn_; }

 private:
  struct Job {
    Loaded loaded;  // Only the plan is left once it is retired.
    std::weak_ptr<void> hold;
    std::tuple<int64_t, int64_t, bool> engine_settings;  // Those that the job gives.
    at::Tensor adapter;
  };

  // Returns the jobs that are left.
  absl::StatusOr<std::vector<Job>> AwaitRetired();
  absl::StatusOr<Loaded> LoadFirst(const v1::StartLearning& start, ModelRequest request,
                                   const std::function<bool()>& cancelled,
                                   const std::optional<ShardGroup::Meeting>& shards)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(loading_);
  absl::StatusOr<Loaded> Join(const v1::StartLearning& start, ModelRequest request,
                              const std::vector<Job>& others)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(loading_);
  // For the whole process, so jobs that join the first have its kernels.
  absl::StatusOr<KernelWinners> ChooseKernels(const KernelContest& contest,
                                              const KernelWinners& kept);
  // What this process can reach of its device's memory, BytesBesideTensors included.
  int64_t ReachableBytes(int shards) const;
  // Shards must make the same plan, so each takes the least memory and the costliest kind.
  absl::Status Agree(ProcessKind& kind, int64_t& bytes);

  const Options options_;
  const ProcessKind kind_;
  const int64_t first_gpu_bytes_;  // What the GPU had for this process before any job.
  const std::shared_ptr<ShardGroup> shards_ = std::make_shared<ShardGroup>();
  DeviceTurn turn_;
  ModelCache models_;
  absl::Mutex loading_;
  int64_t budget_ ABSL_GUARDED_BY(loading_) = 0;  // As the first of the present jobs found it.
  uint64_t last_engine_ ABSL_GUARDED_BY(loading_) = 0;
  mutable absl::Mutex mutex_;
  std::map<uint64_t, Job> jobs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort
