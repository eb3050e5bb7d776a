#include "learner/rank/trainer.h"

#include <ATen/ops/zeros.h>

#include "absl/time/clock.h"
#include "job/lora_options.h"
#include "model/lora/peft.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr const char* kOptimizerFile = "optimizer.safetensors";

}  // namespace

Trainer::Trainer(const JobDevice::Loaded& loaded, const v1::StartLearning& start)
    : model_(loaded.model),
      spec_(start.spec()),
      plan_(loaded.plan),
      prompts_(loaded.prompts),
      policy_(model_->decoder.NewAdapter(
          ToLoraConfig(spec_.lora()),
          plan_.joined ? Decoder::Role::kApart : Decoder::Role::kLearner)) {
  const auto zeros = [&] {
    return at::zeros({policy_.layout().size()}, model_->options.dtype(at::kFloat));
  };
  state_ = {zeros(), zeros(), zeros()};
  gradient_ = zeros();
  if (spec_.beta() > 0 && spec_.lora().has_init_from()) {
    reference_flat_ = zeros();
    reference_.emplace(model_->config, policy_.layout().config(), model_->options);
  }
  if (spec_.has_teacher()) teacher_ = loaded.teacher ? loaded.teacher : model_;
  if (start.has_teacher_lora()) {
    teacher_adapter_.emplace(teacher_->config, ToLoraConfig(start.teacher_lora()), model_->options);
    teacher_flat_ = at::zeros({teacher_adapter_->layout().size()}, gradient_.options());
  }
}

absl::Status Trainer::Initialise(const fs::path& checkpoint) {
  if (teacher_adapter_) {
    ASSIGN_OR_RETURN(const at::Tensor stored,
                     ReadPeftAdapter(spec_.teacher().adapter(), teacher_adapter_->layout()));
    teacher_flat_.copy_(stored);
  }
  const AdapterLayout& layout = policy_.layout();
  const fs::path source = checkpoint.empty() ? fs::path(spec_.lora().init_from()) : checkpoint;
  ASSIGN_OR_RETURN(const at::Tensor adapter,
                   source.empty() ? layout.Initial(spec_.seed()) : ReadPeftAdapter(source, layout));
  state_.adapter.copy_(adapter);
  if (checkpoint.empty()) {
    if (reference_) reference_flat_.copy_(adapter);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const auto file, SafetensorsFile::Open(checkpoint / kOptimizerFile));
  for (const auto& [prefix, buffer] :
       {std::pair("exp_avg.", state_.exp_avg), std::pair("exp_avg_sq.", state_.exp_avg_sq),
        std::pair("reference.", reference_flat_)}) {
    if (!buffer.defined()) continue;
    ASSIGN_OR_RETURN(const at::Tensor stored, ReadFactors(layout, file, prefix));
    buffer.copy_(stored);
  }
  return absl::OkStatus();
}

absl::Status Trainer::ShareState(Collective* ranks) {
  for (const at::Tensor& buffer :
       {state_.adapter, state_.exp_avg, state_.exp_avg_sq, reference_flat_, teacher_flat_}) {
    if (ranks != nullptr && buffer.defined()) RETURN_IF_ERROR(ranks->BroadcastFromFirst(buffer));
  }
  policy_.Load(state_.adapter);
  if (reference_) reference_->Load(reference_flat_);
  if (teacher_adapter_) teacher_adapter_->Load(teacher_flat_);
  return absl::OkStatus();
}

absl::Status Trainer::Save(const fs::path& folder) const {
  const AdapterLayout& layout = policy_.layout();
  const TrainingState& state = before_step_ ? *before_step_ : state_;
  RETURN_IF_ERROR(WritePeftAdapter(folder, layout, state.adapter, model_->config, spec_.model()));
  auto tensors = NamedFactors(layout, state.exp_avg.cpu(), "exp_avg.");
  tensors.merge(NamedFactors(layout, state.exp_avg_sq.cpu(), "exp_avg_sq."));
  if (reference_) tensors.merge(NamedFactors(layout, reference_flat_.cpu(), "reference."));
  return WriteSafetensors(folder / kOptimizerFile, tensors);
}

absl::StatusOr<v1::LossSums> Trainer::ComputeGradient(v1::ComputeGradient work,
                                                      const std::function<bool()>& interrupted) {
  const absl::Time pause =
      work.has_seconds() ? absl::Now() + absl::Seconds(work.seconds()) : absl::InfiniteFuture();
  if (work.resumes()) return pass_->Run(iteration_, gradient_, interrupted, pause);
  iteration_ = work.iteration();
  if (iteration_ == 0) {
    const GradientPass::Context context = {*model_,
                                           spec_,
                                           policy_,
                                           reference_ ? &*reference_ : nullptr,
                                           plan_,
                                           teacher_.get(),
                                           teacher_adapter_ ? &*teacher_adapter_ : nullptr,
                                           prompts_.get()};
    pass_ = std::make_unique<GradientPass>(context, std::move(work));
  }
  return pass_->Run(iteration_, gradient_.zero_(), interrupted, pause);
}

absl::StatusOr<double> Trainer::Update(const v1::Update& update, Collective* ranks) {
  if (ranks != nullptr) RETURN_IF_ERROR(ranks->Sum(gradient_));
  if (iteration_ + 1 == spec_.num_iterations()) {
    before_step_.reset();
    pass_.reset();
  } else if (iteration_ == 0) {
    before_step_ = state_.Clone();
  }
  const double norm = AdamWStep(spec_, update.learning_rate(), update.number(), gradient_, state_);
  policy_.Load(state_.adapter);
  return norm;
}

}  // namespace cohort
