#include "learner/rank/rank.h"

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "job/methods.h"
#include "job/placement/cost_model.h"
#include "kernels/cpu/threads.h"
#include "learner/rank/trainer.h"
#include "learner/rank/untrained_tokens.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"

namespace cohort {

struct Rank::Job {
  Job(JobDevice::Loaded given, const v1::StartLearning& start)
      : loaded(std::move(given)), trainer(loaded, start) {}

  const JobDevice::Loaded loaded;
  Trainer trainer;
};

Rank::Rank(Options options, JobDevice& device)
    : options_(std::move(options)), device_(device), sender_(options_.place.host) {}

Rank::~Rank() = default;

absl::StatusOr<v1::RankResult> Rank::Execute(v1::RankCommand command,
                                             const std::function<bool()>& interrupted) {
  const absl::Cleanup idle = [this] {
    if (device_.options().generates && device_.device().is_cpu()) kernels::cpu::ReleaseThreads();
  };
  std::unique_lock<DeviceTurn> turn;
  if (command.has_compute() && device_.takes_turns()) {
    v1::ComputeGradient& work = *command.mutable_compute();
    const absl::Time asked = absl::Now();
    device_.turn().lock(work.weight());
    turn = {device_.turn(), std::adopt_lock};
    // After a pause it may have to wait as long again.
    if (work.has_seconds())
      work.set_seconds(std::max(work.seconds(), absl::ToDoubleSeconds(absl::Now() - asked)));
  }
  const absl::Time began = absl::Now();
  v1::RankResult result;
  RETURN_IF_ERROR(Catching([&] {
    UseDevice(options_.place.device);
    return Obey(command, interrupted, result);
  }));
  result.set_seconds(absl::ToDoubleSeconds(absl::Now() - began));
  return result;
}

absl::Status Rank::Obey(v1::RankCommand& command, const std::function<bool()>& interrupted,
                        v1::RankResult& result) {
  if (command.has_connect()) {
    ASSIGN_OR_RETURN(ranks_, Collective::Create(*options_.rendezvous, options_.place));
    return absl::OkStatus();
  }
  if (command.has_start()) return Start(command.job(), command.start(), interrupted, result);
  if (command.has_end()) {
    device_.Retire(command.job());
    sender_.EndJob(command.job());
    jobs_.erase(command.job());
    return absl::OkStatus();
  }
  Job& job = *jobs_.at(command.job());
  Trainer& trainer = job.trainer;
  if (command.has_share_state()) {
    sender_.AwaitNccl();
    RETURN_IF_ERROR(trainer.ShareState(ranks_.get()));
    device_.ShareAdapter(command.job(), trainer.adapter());
    result.set_adapter_checksum(AdapterChecksum(trainer.adapter()));
  } else if (command.has_compute()) {
    return Compute(job, std::move(*command.mutable_compute()), interrupted, result);
  } else if (command.has_update()) {
    sender_.AwaitNccl();
    ASSIGN_OR_RETURN(const double norm, trainer.Update(command.update(), ranks_.get()));
    result.set_grad_norm(norm);
    result.set_largest_weight(trainer.adapter().abs().amax().item<double>());
    result.set_adapter_checksum(AdapterChecksum(trainer.adapter()));
  } else if (command.has_open_links()) {
    return sender_.Open(command.job(), command.open_links(), result);
  } else if (command.has_send_adapter()) {
    sender_.Send(command.job(), command.send_adapter(), trainer.adapter());
  } else if (command.has_save_state()) {
    return trainer.Save(command.save_state());
  }
  return absl::OkStatus();
}

absl::Status Rank::Start(uint64_t id, const v1::StartLearning& start,
                         const std::function<bool()>& interrupted, v1::RankResult& result) {
  const int shards = ShardsOf(start.spec()), rank = options_.place.rank;
  std::optional<ShardGroup::Meeting> meeting;
  if (shards > 1) {
    meeting = {options_.rendezvous->Within(absl::StrCat("job ", id, " copy ", rank / shards)),
               options_.place};
    meeting->place.rank = rank % shards;
    meeting->place.size = shards;
  }
  ASSIGN_OR_RETURN(const JobDevice::Loaded loaded, device_.Load(id, start, interrupted, meeting));
  if (start.trains() && start.checkpoint().empty() && !start.spec().benchmark().random_weights())
    RETURN_IF_ERROR(CheckLearnable(*loaded.model, start.rows()));
  result.set_fingerprint(loaded.model->fingerprint);
  *result.mutable_kernel_winners() = loaded.kernel_winners;
  result.set_micro_batch_tokens(static_cast<int>(loaded.plan.micro_batch_tokens));
  result.set_prompt_saving(
      PromptSaving(loaded.model->config, start.spec(), start.rows(), loaded.plan));
  auto job = std::make_unique<Job>(loaded, start);
  Trainer& trainer = (jobs_[id] = std::move(job))->trainer;
  if (trainer.teacher() != nullptr) result.set_teacher_fingerprint(trainer.teacher()->fingerprint);
  if (rank > 0) return absl::OkStatus();
  RETURN_IF_ERROR(trainer.Initialise(start.checkpoint()));
  if (start.has_teacher_lora())
    result.set_teacher_adapter_checksum(AdapterChecksum(trainer.teacher_adapter()));
  return absl::OkStatus();
}

absl::Status Rank::Compute(Job& job, v1::ComputeGradient work,
                           const std::function<bool()>& interrupted, v1::RankResult& result) {
  const bool sharded = job.loaded.model->config.shard.count > 1;
  if (sharded) sender_.AwaitNccl();
  try {
    ASSIGN_OR_RETURN(*result.mutable_sums(),
                     job.trainer.ComputeGradient(std::move(work), interrupted));
    return absl::OkStatus();
  } catch (const std::exception& error) {
    // The other shards are left waiting in a sum.
    const absl::Status status = ExceptionToStatus(error);
    return sharded ? DeviceFault(status.message()) : status;
  }
}

}  // namespace cohort
