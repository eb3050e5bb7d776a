#include "learner/rank/trainer.h"

#include <ATen/ops/zeros.h>

#include "absl/strings/match.h"
#include "data/model_input/model_input.h"
#include "model/lora/peft.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

constexpr const char* kOptimizerFile = "optimizer.safetensors";

}  // namespace

Trainer::Trainer(std::shared_ptr<const Model> model, const v1::JobSpec& spec)
    : model_(std::move(model)),
      spec_(spec),
      policy_(model_->config, ToLoraConfig(spec.lora()), model_->options) {
  const auto zeros = [&] {
    return at::zeros({policy_.layout().size()}, model_->options.dtype(at::kFloat));
  };
  state_ = {zeros(), zeros(), zeros()};
  gradient_ = zeros();
  if (spec.beta() > 0 && spec.lora().has_init_from()) {
    reference_flat_ = zeros();
    reference_.emplace(model_->config, policy_.layout().config(), model_->options);
  }
}

absl::Status Trainer::Initialise(const fs::path& checkpoint) {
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
       {state_.adapter, state_.exp_avg, state_.exp_avg_sq, reference_flat_}) {
    if (ranks != nullptr && buffer.defined()) RETURN_IF_ERROR(ranks->BroadcastFromFirst(buffer));
  }
  policy_.Load(state_.adapter);
  if (reference_) reference_->Load(reference_flat_);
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

absl::StatusOr<int> Trainer::ChooseMicroBatch(int prompt_tokens, int64_t memory) {
  const bool gpu = model_->device().is_cuda();
  // Beyond these sizes, matrix products get no faster.
  const int64_t plenty = gpu ? 16384 : 2048;
  // The optimizer's temporaries, and with several iterations a copy of its state.
  const int64_t fixed =
      (spec_.num_iterations() > 1 ? 6 : 3) * gradient_.nbytes() +
      kernels::FusedLogProbsScratchBytes(model_->config.vocab_size, model_->device());
  const auto token_bytes = [&](bool recompute) {
    // A fifth more, for the allocator's gaps.
    return model_->decoder.TrainingBytesPerToken(spec_.lora().r(), recompute) * 6 / 5;
  };
  const bool given = spec_.has_gradient_checkpointing();
  most_kept_tokens_ = spec_.gradient_checkpointing() ? 0 : (memory - fixed) / token_bytes(false);
  const bool may_recompute = !given || spec_.gradient_checkpointing();
  const int64_t most = (memory - fixed) / token_bytes(may_recompute);

  prompt_tokens = std::max(prompt_tokens, spec_.max_prompt_length());
  const int64_t longest = prompt_tokens + spec_.max_completion_length();
  // Recomputing costs a third more, which is worse than smaller micro-batches up to a point.
  const int64_t chosen =
      std::min(plenty, most_kept_tokens_ >= plenty / 8 ? most_kept_tokens_ : most);
  const int64_t tokens = spec_.micro_batch_tokens() > 0 ? spec_.micro_batch_tokens() : chosen;
  // No micro-batch is larger than a step.
  const int64_t step = longest * spec_.prompts_per_step() * spec_.num_generations();
  const int64_t largest = std::max(std::min(tokens, step), longest);
  const auto refuse = [&](const std::string& cause) {
    return InputError(
        cause, " Lower ",
        largest > longest ? "micro_batch_tokens" : "max_completion_length or max_prompt_length",
        may_recompute ? "." : ", or allow gradient_checkpointing.");
  };
  if (largest > most) {
    return refuse(absl::StrCat("the learner has ", HumanBytes(std::max<int64_t>(memory, 0)),
                               " free, but ", WithCommas(largest), " tokens at once need ",
                               HumanBytes(fixed + largest * token_bytes(may_recompute)), "."));
  }
  // A CPU's memory is not tried, since the system would not refuse it but end the process.
  if (!gpu) return static_cast<int>(tokens);
  const absl::Status tried =
      Catching([&] { return TryLargestBatch(prompt_tokens, static_cast<int>(largest)); });
  if (absl::StrContains(tried.message(), "out of memory")) {
    return refuse(absl::StrCat("the GPU ran out of memory in a trial with ", WithCommas(largest),
                               " tokens at once."));
  }
  RETURN_IF_ERROR(tried);
  return static_cast<int>(tokens);
}

absl::Status Trainer::TryLargestBatch(int prompt_tokens, int tokens) {
  v1::ComputeGradient work;
  work.add_prompts()->mutable_prompt()->mutable_token_ids()->Resize(prompt_tokens, 0);
  v1::MicroBatch& batch = *work.add_micro_batches();
  const int length = spec_.max_completion_length();
  for (int left = tokens; left >= prompt_tokens + length;) {
    v1::MicroBatch::Part& part = *batch.add_parts();
    for (left -= prompt_tokens; left >= length && part.samples_size() < spec_.num_generations();
         left -= length) {
      v1::TrainingSample& sample = *part.add_samples();
      sample.mutable_token_ids()->Resize(length, 0);
      sample.mutable_logprobs()->Resize(length, 0);
      sample.set_advantage(1);
      sample.set_weight(1);
    }
  }
  return GradientPass(PassContext(), std::move(work))
      .Run(0, gradient_, [] { return false; })
      .status();
}

GradientPass::Context Trainer::PassContext() const {
  return {*model_, spec_, policy_, reference_ ? &*reference_ : nullptr, most_kept_tokens_};
}

absl::StatusOr<v1::LossSums> Trainer::ComputeGradient(v1::ComputeGradient work,
                                                      const std::function<bool()>& interrupted) {
  iteration_ = work.iteration();
  if (iteration_ == 0) pass_ = std::make_unique<GradientPass>(PassContext(), std::move(work));
  return pass_->Run(iteration_, gradient_.zero_(), interrupted);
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
