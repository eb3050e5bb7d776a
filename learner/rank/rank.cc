#include "learner/rank/rank.h"

#include "absl/time/clock.h"
#include "job/methods.h"
#include "learner/rank/adapter_sender.h"
#include "learner/rank/trainer.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"

namespace cohort {

Rank::Rank(Options options, JobDevice& device)
    : options_(std::move(options)),
      device_(device),
      sender_(std::make_unique<AdapterSender>(options_.place.host)) {}

Rank::~Rank() = default;

absl::StatusOr<v1::RankResult> Rank::Execute(v1::RankCommand command,
                                             const std::function<bool()>& interrupted) {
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
  } else if (command.has_start()) {
    return Start(command.start(), interrupted, result);
  } else if (command.has_end()) {
    sender_->CloseAll();
    device_.ShareAdapter({});
    trainer_.reset();
  } else if (command.has_share_state()) {
    sender_->AwaitNccl();
    RETURN_IF_ERROR(trainer_->ShareState(ranks_.get()));
    device_.ShareAdapter(trainer_->adapter());
    result.set_adapter_checksum(AdapterChecksum(trainer_->adapter()));
  } else if (command.has_compute()) {
    return Compute(std::move(*command.mutable_compute()), interrupted, result);
  } else if (command.has_update()) {
    sender_->AwaitNccl();
    ASSIGN_OR_RETURN(const double norm, trainer_->Update(command.update(), ranks_.get()));
    result.set_grad_norm(norm);
    result.set_largest_weight(trainer_->adapter().abs().amax().item<double>());
    result.set_adapter_checksum(AdapterChecksum(trainer_->adapter()));
  } else if (command.has_open_links()) {
    return sender_->Open(command.open_links(), result);
  } else if (command.has_send_adapter()) {
    sender_->Send(command.send_adapter(), trainer_->adapter());
  } else if (command.has_save_state()) {
    return trainer_->Save(command.save_state());
  }
  return absl::OkStatus();
}

absl::Status Rank::Start(const v1::StartLearning& start, const std::function<bool()>& interrupted,
                         v1::RankResult& result) {
  trainer_.reset();
  const int shards = ShardsOf(start.spec()), rank = options_.place.rank;
  std::optional<ShardGroup::Meeting> meeting;
  ++jobs_;
  if (shards > 1) {
    sender_->AwaitNccl();
    meeting = {options_.rendezvous->Within(absl::StrCat("job ", jobs_, " copy ", rank / shards)),
               options_.place};
    meeting->place.rank = rank % shards;
    meeting->place.size = shards;
  }
  ASSIGN_OR_RETURN(const JobDevice::Loaded loaded,
                   device_.LoadForLearner(start, interrupted, meeting));
  sharded_ = shards > 1;
  takes_turns_ = loaded.plan.takes_turns;
  result.set_fingerprint(loaded.model->fingerprint);
  result.set_micro_batch_tokens(static_cast<int>(loaded.plan.micro_batch_tokens));
  trainer_ = std::make_unique<Trainer>(loaded, start);
  if (trainer_->teacher() != nullptr)
    result.set_teacher_fingerprint(trainer_->teacher()->fingerprint);
  if (rank > 0) return absl::OkStatus();
  RETURN_IF_ERROR(trainer_->Initialise(start.checkpoint()));
  if (start.has_teacher_lora())
    result.set_teacher_adapter_checksum(AdapterChecksum(trainer_->teacher_adapter()));
  return absl::OkStatus();
}

absl::Status Rank::Compute(v1::ComputeGradient work, const std::function<bool()>& interrupted,
                           v1::RankResult& result) {
  std::unique_lock turn(device_.turn(), std::defer_lock);
  if (takes_turns_) turn.lock();
  if (sharded_) sender_->AwaitNccl();
  try {
    ASSIGN_OR_RETURN(*result.mutable_sums(),
                     trainer_->ComputeGradient(std::move(work), interrupted));
    return absl::OkStatus();
  } catch (const std::exception& error) {
    // The other shards are left waiting in a sum.
    const absl::Status status = ExceptionToStatus(error);
    return sharded_ ? DeviceFault(status.message()) : status;
  }
}

}  // namespace cohort
