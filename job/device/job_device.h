#pragma once

#include <functional>
#include <memory>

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
    bool networked = false;
    int64_t most_tensor_bytes = 0;  // On a GPU. 0 is no limit.
  };

  struct Loaded {
    std::shared_ptr<const Model> model;
    MemoryPlan plan;
    std::shared_ptr<const Model> teacher;  // Null unless a teacher has weights of its own.
  };

  explicit JobDevice(const Options& options);

  at::Device device() const { return options_.device; }

  // Plans the memory and checks the kernels, and only then downloads and loads the weights. They
  // are ready on every stream when this returns. The row sizes must cover every prompt of the job.
  absl::StatusOr<Loaded> LoadForLearner(const v1::StartLearning& start,
                                        const std::function<bool()>& cancelled);
  // In a learner's process, this is what the learner has loaded.
  absl::StatusOr<Loaded> LoadForWorker(const v1::JobSpec& spec, const v1::RowSizes& rows,
                                       const std::function<bool()>& cancelled);

 private:
  absl::Status EndLastJob() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Loaded> Load(const v1::StartLearning& start,
                              const std::function<bool()>& cancelled)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // What the plan may count on, BytesBesideTensors included.
  int64_t Budget(double weight_bytes) const;

  const Options options_;
  const ProcessKind kind_;
  const int64_t first_gpu_bytes_;  // What the GPU had for this process before any job.
  absl::Mutex mutex_;
  ModelCache models_;
  Loaded loaded_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort
