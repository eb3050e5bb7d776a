#include "job/device/job_device.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "job/device/kernel_check.h"
#include "job/lora_options.h"
#include "kernels/backend.h"
#include "model/config/sharding.h"
#include "model/hub/hub.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "runtime/device/device.h"

namespace cohort {
namespace {

ProcessKind KindOf(const JobDevice::Options& options) {
  const bool gpu = options.device.is_cuda();
  return {.learns = options.learns,
          .generates = options.generates,
          .colocated = options.colocated,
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

// A process with one role leaves room for the other's, which may run on this machine too.
int64_t HostBudget(const ProcessKind& kind, double reach, double weight_bytes) {
  const double share = kind.learns && kind.generates ? 0.9 : 0.45;
  return static_cast<int64_t>(std::min(reach, weight_bytes + share * (reach - weight_bytes)));
}

}  // namespace

JobDevice::JobDevice(const Options& options)
    : options_(options),
      kind_(KindOf(options)),
      first_gpu_bytes_(kind_.gpu ? GpuBytesForTensors(options.device) + kGpuContextBytes : 0) {}

int64_t JobDevice::ReachableBytes(int shards) const {
  if (!kind_.gpu)
    return ReadHostLimits().available_memory_bytes + MeasureMemory(options_.device).host_bytes();
  // Earlier jobs may have taken up to `beside` already, and another program may have taken more.
  const int64_t beside = BytesBesideTensors(kind_, shards);
  const int64_t bytes = std::min(first_gpu_bytes_, GpuBytesForTensors(options_.device) + beside);
  const int64_t limit = options_.most_tensor_bytes;
  return limit > 0 ? std::min(bytes, limit + beside) : bytes;
}

absl::Status JobDevice::Agree(ProcessKind& kind, int64_t& bytes) {
  ASSIGN_OR_RETURN(const auto all_bytes, shards_->Exchange(bytes));
  ASSIGN_OR_RETURN(const auto hoppers, shards_->Exchange(kind.hopper));
  ASSIGN_OR_RETURN(const auto flags,
                   shards_->Exchange(kind.generates + 2 * kind.colocated + 4 * kind.twins));
  bytes = std::ranges::min(all_bytes);
  kind.hopper = std::ranges::max(hoppers) != 0;
  const bool overlaps = kind.learns && kind.generates && !kind.colocated;
  if (shards_->count() == 1 || (std::ranges::count(flags, flags[0]) == flags.size() && !overlaps))
    return absl::OkStatus();
  return InputError("tensor_parallel_size needs the same --kernels and --colocate in all of a ",
                    "model's processes, and --colocate in place of --local-worker.");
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

absl::StatusOr<JobDevice::Loaded> JobDevice::Load(
    const v1::StartLearning& start, const std::function<bool()>& cancelled,
    const std::optional<ShardGroup::Meeting>& shards) {
  const v1::JobSpec& spec = start.spec();
  const at::Device device = options_.device;
  const auto find = [&](const auto& named, bool weights) {
    return FindModel(named.model(), {named.model_revision(), weights, cancelled});
  };
  RETURN_IF_ERROR(EndLastJob());
  shards_->Leave();
  if (shards) RETURN_IF_ERROR(shards_->Join(*shards));
  const Shard shard = {shards_->index(), shards_->count()};
  ProcessKind kind = kind_;
  int64_t budget = ReachableBytes(shard.count);
  RETURN_IF_ERROR(Agree(kind, budget));
  ASSIGN_OR_RETURN(const ModelFolder folder, find(spec, /*weights=*/false));
  ASSIGN_OR_RETURN(const ModelConfig config, LoadModelConfig(folder.path));
  RETURN_IF_ERROR(CheckSplits(config, shard.count));
  TeacherShape teacher;
  if (start.has_teacher_lora()) teacher.adapter = ToLoraConfig(start.teacher_lora());
  if (kind_.learns && spec.teacher().has_model()) {
    ASSIGN_OR_RETURN(const ModelFolder teachers, find(spec.teacher(), /*weights=*/false));
    ASSIGN_OR_RETURN(teacher.model, LoadModelConfig(teachers.path));
  }
  const MemoryPlanner planner(config, spec, start.rows(), kind, teacher, start.trains());
  if (!kind.gpu) budget = HostBudget(kind, budget, planner.footprint().Weights());
  ASSIGN_OR_RETURN(const MemoryPlan plan, planner.Fit(budget));
  if (const int64_t free = ReadHostLimits().available_memory_bytes; plan.host_bytes > free) {
    return InputError("the longest sample fits on the GPU only with ", HumanBytes(plan.host_bytes),
                      " of its activations in the host's memory, where ", HumanBytes(free),
                      " is free. Lower max_completion_length or max_prompt_length.");
  }

  ModelRequest request{.folder = folder.path,
                       .device = device,
                       .dtype = spec.dtype() == "bfloat16" ? at::kBFloat16 : at::kFloat,
                       .random_weights = spec.benchmark().random_weights(),
                       .load_in_4bit = spec.load_in_4bit(),
                       .room = plan.room,
                       .shard = shard,
                       .shards = shards_};
  models_.KeepOnly(request);
  ReleaseCachedMemory(device);
  if (kind_.gpu) {
    const int64_t most = budget - BytesBesideTensors(kind_, shard.count);
    LimitGpuMemory(device, most);
    if (!kind_.twins)
      RETURN_IF_ERROR(CheckJobKernels(device, ShardOf(config, shard), spec, planner.process()));
    if (!kind_.twins && teacher.model)
      RETURN_IF_ERROR(
          CheckJobKernels(device, ShardOf(*teacher.model, shard), spec, {.generates = false}));
    ReleaseCachedMemory(device);
    LimitGpuMemory(device, AllocatorLimit(plan, most));
  }
  if (!request.random_weights) RETURN_IF_ERROR(find(spec, /*weights=*/true).status());
  ASSIGN_OR_RETURN(auto model, models_.Get(request, cancelled));
  std::shared_ptr<const Model> teachers_model;
  if (teacher.model) {
    ASSIGN_OR_RETURN(const ModelFolder teachers, find(spec.teacher(), !request.random_weights));
    request.folder = teachers.path;
    request.room = {};
    ASSIGN_OR_RETURN(teachers_model, Model::Load(request, cancelled));
  }
  // cuBLAS takes a thread's workspace at its first product. Later, that would split the block that
  // the KV cache comes back to in each turn.
  if (kind_.gpu) at::zeros({8, 8}, model->options).mm(at::zeros({8, 8}, model->options));
  Synchronize(device);
  ReleaseCachedMemory(device);
  if (model->images != nullptr) model->images->Reset(plan.image_feature_bytes);
  return loaded_ = {std::move(model), plan, std::move(teachers_model)};
}

absl::StatusOr<JobDevice::Loaded> JobDevice::LoadForLearner(
    const v1::StartLearning& start, const std::function<bool()>& cancelled,
    const std::optional<ShardGroup::Meeting>& shards) {
  absl::MutexLock lock(&mutex_);
  return Load(start, cancelled, shards);
}

absl::StatusOr<JobDevice::Loaded> JobDevice::LoadForWorker(
    const v1::JobSpec& spec, const v1::RowSizes& rows, const std::function<bool()>& cancelled,
    const std::optional<ShardGroup::Meeting>& shards) {
  absl::MutexLock lock(&mutex_);
  if (!options_.learns) {
    v1::StartLearning start;
    *start.mutable_spec() = spec;
    *start.mutable_rows() = rows;
    return Load(start, cancelled, shards);
  }
  if (loaded_.model == nullptr) return absl::CancelledError("the learner has no model");
  return loaded_;
}

void JobDevice::LeaveShards() {
  if (options_.learns) return;
  absl::MutexLock lock(&mutex_);
  shards_->Leave();
}

void JobDevice::ShareAdapter(at::Tensor flat) {
  absl::MutexLock lock(&adapter_mutex_);
  adapter_ = std::move(flat);
}

at::Tensor JobDevice::shared_adapter() const {
  absl::MutexLock lock(&adapter_mutex_);
  return adapter_;
}

}  // namespace cohort
