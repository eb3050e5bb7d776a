#include "job/device/job_device.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "job/choice_settings.h"
#include "job/device/kernel_choice.h"
#include "job/lora_options.h"
#include "job/methods.h"
#include "kernels/backend.h"
#include "kernels/cpu/threads.h"
#include "model/config/sharding.h"
#include "model/hub/hub.h"
#include "runtime/base/host.h"
#include "runtime/base/log.h"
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
          .hopper = gpu && DescribeGpu(options.device.index()).is_hopper(),
          .twins = kernels::GetBackend() == kernels::Backend::kReference};
}

// The allocator gets a little more than the plan where the card has it, so that an error in the
// plan need not end a job. The limit still keeps its cache from filling the card.
int64_t AllocatorLimit(const MemoryPlan& plan, int64_t most) {
  if (plan.most_jobs > 1) return most;
  return std::min(most, plan.tensor_bytes + plan.tensor_bytes / 16 + (int64_t{1} << 28));
}

// A process with one role leaves room for the other's, which may run on this machine too.
int64_t HostBudget(const ProcessKind& kind, double reach, double weight_bytes) {
  const double share = kind.learns && kind.generates ? 0.9 : 0.45;
  return static_cast<int64_t>(std::min(reach, weight_bytes + share * (reach - weight_bytes)));
}

std::tuple<int64_t, int64_t, bool> EngineSettings(const v1::JobSpec& spec) {
  return {spec.max_decode_batch(), spec.kv_cache_tokens(), HasFp8Cache(spec)};
}

TeacherShape TeachersAdapter(const v1::StartLearning& start) {
  if (!start.has_teacher_lora()) return {};
  return {.adapter = ToLoraConfig(start.teacher_lora())};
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

absl::StatusOr<KernelWinners> JobDevice::ChooseKernels(const KernelContest& contest,
                                                       const KernelWinners& kept) {
  absl::StatusOr<kernels::Choices> choices = CheckJobKernels(contest.gpu, contest.shapes);
  KernelWinners winners;
  if (choices.ok()) winners = ChooseFastestKernels(contest, kept, *choices);
  // What every shard computes for itself must round alike on all.
  ASSIGN_OR_RETURN(const auto rows, shards_->Exchange(choices.ok() ? choices->quantized_rows : 0));
  RETURN_IF_ERROR(choices.status());
  choices->quantized_rows = static_cast<int>(rows[0]);
  LogInfo(DescribeKernels(contest, *choices));
  kernels::SetChoices(*std::move(choices));
  return winners;
}

absl::StatusOr<std::vector<JobDevice::Job>> JobDevice::AwaitRetired() {
  // A worker ends its part on a thread of its own, after its current decode step.
  constexpr absl::Duration kLongestStep = absl::Minutes(10);
  for (const absl::Time deadline = absl::Now() + kLongestStep; absl::Now() < deadline;
       absl::SleepFor(absl::Milliseconds(5))) {
    absl::MutexLock lock(&mutex_);
    std::erase_if(jobs_, [](const auto& entry) { return entry.second.hold.expired(); });
    std::vector<Job> left;
    for (const auto& [id, job] : jobs_) {
      if (job.loaded.hold != nullptr) left.push_back(job);
    }
    if (left.size() == jobs_.size()) return left;
  }
  return Fault("the last job did not free its memory in ", absl::FormatDuration(kLongestStep));
}

absl::StatusOr<JobDevice::Loaded> JobDevice::LoadFirst(
    const v1::StartLearning& start, ModelRequest request, const std::function<bool()>& cancelled,
    const std::optional<ShardGroup::Meeting>& shards) {
  const v1::JobSpec& spec = start.spec();
  const at::Device device = options_.device;
  const auto find = [&](const auto& named, bool weights) {
    return FindModel(named.model(), {named.model_revision(), weights, cancelled});
  };
  shards_->Leave();
  if (shards) RETURN_IF_ERROR(shards_->Join(*shards));
  const Shard shard = {shards_->index(), shards_->count()};
  ProcessKind kind = kind_;
  kind.learners = std::max(start.learners(), 1);
  int64_t budget = ReachableBytes(shard.count);
  RETURN_IF_ERROR(Agree(kind, budget));
  ASSIGN_OR_RETURN(const ModelConfig config, LoadModelConfig(request.folder));
  RETURN_IF_ERROR(CheckSplits(config, shard.count));
  TeacherShape teacher = TeachersAdapter(start);
  if (kind_.learns && spec.teacher().has_model()) {
    ASSIGN_OR_RETURN(const ModelFolder teachers, find(spec.teacher(), /*weights=*/false));
    ASSIGN_OR_RETURN(teacher.model, LoadModelConfig(teachers.path));
  }
  const MemoryPlanner planner(config, spec, start.rows(), kind, teacher, start.trains(),
                              {CanShare(spec) ? std::max(start.most_jobs(), 1) : 1});
  if (!kind.gpu) budget = HostBudget(kind, budget, planner.footprint().Weights());
  ASSIGN_OR_RETURN(const MemoryPlan plan, planner.Fit(budget));
  if (const int64_t free = ReadHostLimits().available_memory_bytes; plan.host_bytes > free) {
    return InputError("the longest sample fits on the GPU only with ", HumanBytes(plan.host_bytes),
                      " of its activations in the host's memory, where ", HumanBytes(free),
                      " is free. Lower max_completion_length or max_prompt_length.");
  }

  budget_ = budget;
  request.room = plan.room;
  request.shard = shard;
  models_.KeepOnly(request);
  ReleaseCachedMemory(device);
  KernelWinners winners;
  if (kind_.gpu) {
    const int64_t most = budget - BytesBesideTensors(kind_, shard.count);
    LimitGpuMemory(device, most);
    if (!kind_.twins) {
      const bool shared = plan.most_jobs > 1;
      const ModelConfig part = ShardOf(config, shard);
      auto shapes = KernelShapesOf(part, spec, shared ? kind : planner.process(), shared);
      if (teacher.model) {
        std::ranges::copy(
            KernelShapesOf(ShardOf(*teacher.model, shard), spec, {.generates = false}),
            std::back_inserter(shapes));
      }
      ASSIGN_OR_RETURN(winners, ChooseKernels({device, part, shapes, spec, start.rows(), plan},
                                              start.kernel_winners()));
    }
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
  std::shared_ptr<PromptCache> prompts;
  if (plan.prompt_sites > 0) {
    prompts = std::make_shared<PromptCache>(
        *model, PromptCache::Size{plan.prompt_tokens, plan.prompt_sites, ShortestKeptPrefix(kind)});
  }
  return Loaded{nullptr,
                std::move(model),
                plan,
                std::move(teachers_model),
                ++last_engine_,
                std::move(prompts),
                std::move(winners)};
}

absl::StatusOr<JobDevice::Loaded> JobDevice::Join(const v1::StartLearning& start,
                                                  ModelRequest request,
                                                  const std::vector<Job>& others) {
  const v1::JobSpec& spec = start.spec();
  const Loaded& first = others[0].loaded;
  if (!CanShare(spec) || std::ssize(others) >= first.plan.most_jobs)
    return NoRoom("it cannot run beside the running jobs");
  request.room = first.plan.room;
  if (!models_.Holds(request)) return NoRoom("the running jobs have other base weights");
  Sharing sharing = {first.plan.most_jobs};
  uint64_t engine = ++last_engine_;
  for (const Job& other : others) {
    sharing.others.push_back(other.loaded.plan);
    if (other.loaded.plan.decode_rows == 0) continue;
    engine = other.loaded.engine;
    if (Generates(spec) && other.engine_settings != EngineSettings(spec))
      return NoRoom(
          "the running jobs have another max_decode_batch, kv_cache_tokens or kv_cache_dtype");
  }
  ASSIGN_OR_RETURN(const ModelConfig config, LoadModelConfig(request.folder));
  ASSIGN_OR_RETURN(const MemoryPlan plan,
                   MemoryPlanner(config, spec, start.rows(), kind_, TeachersAdapter(start),
                                 start.trains(), std::move(sharing))
                       .Fit(budget_));
  return Loaded{nullptr, first.model, plan, nullptr, engine, nullptr, first.kernel_winners};
}

absl::StatusOr<JobDevice::Loaded> JobDevice::Load(
    uint64_t job, const v1::StartLearning& start, const std::function<bool()>& cancelled,
    const std::optional<ShardGroup::Meeting>& shards) {
  absl::MutexLock loading(&loading_);
  const v1::JobSpec& spec = start.spec();
  ASSIGN_OR_RETURN(const ModelFolder folder,
                   FindModel(spec.model(), {spec.model_revision(), /*weights=*/false, cancelled}));
  const bool bfloat16 = DtypeOf(spec, options_.device.is_cuda()) == Dtype::kBFloat16;
  const ModelRequest request{.folder = folder.path,
                             .device = options_.device,
                             .dtype = bfloat16 ? at::kBFloat16 : at::kFloat,
                             .random_weights = spec.benchmark().random_weights(),
                             .load_in_4bit = spec.load_in_4bit(),
                             .shards = shards_};
  ASSIGN_OR_RETURN(const std::vector<Job> others, AwaitRetired());
  ASSIGN_OR_RETURN(Loaded loaded, others.empty() ? LoadFirst(start, request, cancelled, shards)
                                                 : Join(start, request, others));
  kernels::cpu::ReleaseThreads();
  loaded.hold = std::make_shared<char>();
  absl::MutexLock lock(&mutex_);
  jobs_[job] = {loaded, loaded.hold, EngineSettings(spec)};
  return loaded;
}

absl::StatusOr<JobDevice::Loaded> JobDevice::LoadForWorker(
    uint64_t job, const v1::StartRollout& start, const std::function<bool()>& cancelled,
    const std::optional<ShardGroup::Meeting>& shards) {
  if (!options_.learns) {
    v1::StartLearning same;
    *same.mutable_spec() = start.spec();
    *same.mutable_rows() = start.rows();
    same.set_most_jobs(start.most_jobs());
    *same.mutable_kernel_winners() = start.kernel_winners();
    return Load(job, same, cancelled, shards);
  }
  absl::MutexLock lock(&mutex_);
  const auto found = jobs_.find(job);
  if (found != jobs_.end() && found->second.loaded.hold != nullptr) return found->second.loaded;
  return absl::CancelledError("the learner has no model");
}

void JobDevice::Retire(uint64_t job) {
  absl::MutexLock lock(&mutex_);
  if (const auto found = jobs_.find(job); found != jobs_.end())
    found->second = {{.plan = found->second.loaded.plan}, found->second.hold};
}

void JobDevice::LeaveShards() {
  if (!options_.learns) shards_->Leave();
}

void JobDevice::ShareAdapter(uint64_t job, at::Tensor flat) {
  absl::MutexLock lock(&mutex_);
  jobs_.at(job).adapter = std::move(flat);
}

at::Tensor JobDevice::shared_adapter(uint64_t job) const {
  absl::MutexLock lock(&mutex_);
  const auto found = jobs_.find(job);
  return found == jobs_.end() ? at::Tensor() : found->second.adapter;
}

bool JobDevice::keeps_cache() const {
  absl::MutexLock lock(&mutex_);
  return std::ranges::all_of(
      jobs_, [](const auto& entry) { return entry.second.loaded.plan.keeps_cache; });
}

bool JobDevice::takes_turns() const {
  absl::MutexLock lock(&mutex_);
  return std::ranges::any_of(
      jobs_, [](const auto& entry) { return entry.second.loaded.plan.takes_turns; });
}

}  // namespace cohort
