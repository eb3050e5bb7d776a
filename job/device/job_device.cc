#include "job/device/job_device.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "job/device/kernel_check.h"
#include "kernels/backend.h"
#include "model/hub/hub.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"

namespace cohort {
namespace {

ProcessKind KindOf(const JobDevice::Options& options) {
  const bool gpu = options.device.is_cuda();
  return {.learns = options.learns,
          .generates = options.generates,
          .networked = options.networked,
          .gpu = gpu,
          .hopper = gpu && DescribeGpu(options.device.index()).architecture / 10 == 9,
          .twins = kernels::GetBackend() == kernels::Backend::kReference};
}

// The allocator gets a little more than the plan where the card has it, so that an error in the
// plan need not end a job. The limit still keeps its cache from filling the card.
int64_t AllocatorLimit(const MemoryPlan& plan, int64_t most) {
  return std::min(most, plan.tensor_bytes + plan.tensor_bytes / 16 + (int64_t{1} << 28));
}

}  // namespace

JobDevice::JobDevice(const Options& options)
    : options_(options),
      kind_(KindOf(options)),
      first_gpu_bytes_(kind_.gpu ? GpuBytesForTensors(options.device) + kGpuContextBytes : 0) {}

int64_t JobDevice::Budget(double weight_bytes) const {
  if (!kind_.gpu) {
    // A process with one role leaves room for the other's, which may run on this machine too.
    const double share = kind_.learns && kind_.generates ? 0.9 : 0.45;
    const auto reach = static_cast<double>(ReadHostLimits().available_memory_bytes +
                                           MeasureMemory(options_.device).host_bytes());
    return static_cast<int64_t>(std::min(reach, weight_bytes + share * (reach - weight_bytes)));
  }
  // Earlier jobs may have taken up to `beside` already, and another program may have taken more.
  const int64_t beside = BytesBesideTensors(kind_);
  const int64_t bytes = std::min(first_gpu_bytes_, GpuBytesForTensors(options_.device) + beside);
  const int64_t limit = options_.most_tensor_bytes;
  return limit > 0 ? std::min(bytes, limit + beside) : bytes;
}

absl::Status JobDevice::EndLastJob() {
  const std::shared_ptr<const Model> model = std::exchange(loaded_, {}).model;
  if (model == nullptr) return absl::OkStatus();
  // A worker in this process ends its part on a thread of its own, after its current decode step.
  constexpr absl::Duration kLongestStep = absl::Minutes(10);
  const absl::Time deadline = absl::Now() + kLongestStep;
  for (constexpr int kCacheAndThis = 2; model.use_count() > kCacheAndThis;) {
    if (absl::Now() > deadline) {
      return Fault("the last job did not free its memory in ", absl::FormatDuration(kLongestStep));
    }
    absl::SleepFor(absl::Milliseconds(5));
  }
  if (model->images != nullptr) model->images->Reset(0);
  return absl::OkStatus();
}

absl::StatusOr<JobDevice::Loaded> JobDevice::Load(const v1::JobSpec& spec, const v1::RowSizes& rows,
                                                  bool trains,
                                                  const std::function<bool()>& cancelled) {
  const at::Device device = options_.device;
  RETURN_IF_ERROR(EndLastJob());
  ASSIGN_OR_RETURN(ModelFolder folder,
                   FindModel(spec.model(), {spec.model_revision(), /*weights=*/false, cancelled}));
  ASSIGN_OR_RETURN(const ModelConfig config, LoadModelConfig(folder.path));
  const MemoryPlanner planner(config, spec, rows, kind_, trains);
  const int64_t budget = Budget(planner.footprint().Weights());
  ASSIGN_OR_RETURN(const MemoryPlan plan, planner.Fit(budget));

  const ModelRequest request{.folder = folder.path,
                             .device = device,
                             .dtype = spec.dtype() == "bfloat16" ? at::kBFloat16 : at::kFloat,
                             .random_weights = spec.benchmark().random_weights(),
                             .room = plan.room};
  models_.KeepOnly(request);
  ReleaseCachedMemory(device);
  if (kind_.gpu) {
    const int64_t most = budget - BytesBesideTensors(kind_);
    LimitGpuMemory(device, most);
    if (!kind_.twins) RETURN_IF_ERROR(CheckJobKernels(device, config, spec, kind_));
    ReleaseCachedMemory(device);
    LimitGpuMemory(device, AllocatorLimit(plan, most));
  }
  if (!request.random_weights) {
    RETURN_IF_ERROR(
        FindModel(spec.model(), {spec.model_revision(), /*weights=*/true, cancelled}).status());
  }
  ASSIGN_OR_RETURN(auto model, models_.Get(request, cancelled));
  // cuBLAS takes a thread's workspace at its first product. Later, that would split the block that
  // the KV cache comes back to in each turn.
  if (kind_.gpu) at::zeros({8, 8}, model->options).mm(at::zeros({8, 8}, model->options));
  Synchronize(device);
  ReleaseCachedMemory(device);
  if (model->images != nullptr) model->images->Reset(plan.image_feature_bytes);
  return loaded_ = {std::move(model), plan};
}

absl::StatusOr<JobDevice::Loaded> JobDevice::LoadForLearner(
    const v1::JobSpec& spec, const v1::RowSizes& rows, bool trains,
    const std::function<bool()>& cancelled) {
  absl::MutexLock lock(&mutex_);
  return Load(spec, rows, trains, cancelled);
}

absl::StatusOr<JobDevice::Loaded> JobDevice::LoadForWorker(const v1::JobSpec& spec,
                                                           const v1::RowSizes& rows,
                                                           const std::function<bool()>& cancelled) {
  absl::MutexLock lock(&mutex_);
  if (!options_.learns) return Load(spec, rows, /*trains=*/false, cancelled);
  if (loaded_.model == nullptr) return absl::CancelledError("the learner has no model");
  return loaded_;
}

}  // namespace cohort
