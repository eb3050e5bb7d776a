#include "learner/rank/gradient.h"

#include <ATen/ops/stack.h>

#include "data/model_input/model_input.h"
#include "learner/rank/loss.h"
#include "runtime/base/host.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"

namespace cohort {

struct GradientPass::Packed {
  DecoderInput input;
  at::Tensor targets;  // The tokens that the input's output rows predict.
  LossInput loss;
  bool has_gradient = false;
};

GradientPass::GradientPass(const Context& context, v1::ComputeGradient work)
    : context_(context),
      work_(std::move(work)),
      baselines_(work_.micro_batches_size()),
      last_use_(work_.prompts_size(), -1),
      prompts_(work_.prompts_size()),
      decoding_(work_.prompts_size()),
      image_decoders_(context.model.images ? HelperThreads() : 1) {
  for (int index = 0; index < work_.micro_batches_size(); ++index) {
    for (const v1::MicroBatch::Part& part : work_.micro_batches(index).parts()) {
      if (std::exchange(last_use_[part.prompt()], index) >= 0) continue;
      decoding_[part.prompt()] = image_decoders_.Run([this, prompt = part.prompt()] {
        return ToModelPrompt(work_.prompts(prompt).prompt(), context_.model.config);
      });
    }
  }
}

absl::StatusOr<GradientPass::Packed> GradientPass::Pack(int index, int iteration) {
  const v1::JobSpec& spec = context_.spec;
  const at::Device device = context_.model.device();
  RowPacker packer(context_.model);
  std::vector<int64_t> rows, targets, samples, lengths, dropout_keys;
  std::vector<float> sampler;
  std::vector<double> advantages, weights;
  bool has_gradient = false;
  const auto add_keys = [&](uint64_t key, int first, int end) {
    for (int i = first; i < end; ++i) dropout_keys.push_back(static_cast<int64_t>(Derive(key, i)));
  };
  for (const v1::MicroBatch::Part& part : work_.micro_batches(index).parts()) {
    ModelPrompt& prompt = prompts_[part.prompt()];
    if (auto& decoding = decoding_[part.prompt()]; decoding.valid()) {
      ASSIGN_OR_RETURN(prompt, decoding.get());
    }
    const uint64_t key =
        RandomKey(spec.seed(), Stream::kDropout, work_.prompts(part.prompt()).serial(), iteration);
    const int prefix = prompt.prefix_length();
    packer.AddPrefix(prompt);
    add_keys(Derive(key, 0), 0, prefix);
    for (const v1::TrainingSample& sample : part.samples()) {
      const int length = sample.token_ids_size();
      for (int i = 0; i < length; ++i) rows.push_back(packer.rows() + i);
      packer.AddSample({sample.token_ids().data(), static_cast<size_t>(length)});
      // A sample's first row is the prompt's last token, whose mask all samples share.
      add_keys(Derive(key, 0), prefix, prefix + 1);
      add_keys(Derive(key, sample.index() + 1), prefix + 1, prefix + length);
      targets.insert(targets.end(), sample.token_ids().begin(), sample.token_ids().end());
      sampler.insert(sampler.end(), sample.logprobs().begin(), sample.logprobs().end());
      advantages.insert(advantages.end(), length, sample.advantage());
      weights.insert(weights.end(), length, sample.weight());
      samples.insert(samples.end(), length, std::ssize(lengths));
      lengths.push_back(length);
      has_gradient |= sample.weight() != 0 && (sample.advantage() != 0 || spec.beta() > 0);
    }
  }
  Packed packed{.input = packer.Finish(/*training=*/true),
                .targets = Upload(targets, device),
                .loss = {.sampler = Upload(sampler, device).to(at::kDouble),
                         .advantage = Upload(advantages, device),
                         .weight = Upload(weights, device),
                         .sample = Upload(samples, device),
                         .lengths = Upload(lengths, device).to(at::kDouble)},
                .has_gradient = has_gradient};
  packed.input.output_rows = Upload(rows, device);
  if (spec.lora().lora_dropout() > 0) packed.input.lora.dropout_keys = Upload(dropout_keys, device);
  for (const v1::MicroBatch::Part& part : work_.micro_batches(index).parts()) {
    const bool done = iteration + 1 == spec.num_iterations() && last_use_[part.prompt()] == index;
    if (done) prompts_[part.prompt()] = {};
  }
  return packed;
}

at::Tensor GradientPass::Compute(Packed packed, Baselines& baselines,
                                 const at::Tensor& gradient) const {
  const Model& model = context_.model;
  const auto log_probs = [&](const DecoderInput& input, Decoder::Tape* tape) {
    const at::Tensor hidden = model.decoder.Forward(input, tape);
    if (input.interrupted()) return kernels::TokenLogProbs{};
    return kernels::FusedLogProbs(hidden, model.decoder.output_weight(), packed.targets,
                                  model.Logits(context_.spec.temperature()), tape != nullptr);
  };
  DecoderInput& input = packed.input;
  if (context_.spec.beta() > 0 && !baselines.reference.defined()) {
    DecoderInput frozen = input;
    frozen.lora = {context_.reference};
    baselines.reference = log_probs(frozen, nullptr).logprobs;
  }
  input.lora.weights = &context_.policy;
  Decoder::Tape tape{.recompute = input.tokens.numel() > context_.most_kept_tokens};
  const kernels::TokenLogProbs policy = log_probs(input, packed.has_gradient ? &tape : nullptr);
  if (input.interrupted()) return {};

  LossInput& terms = packed.loss;
  terms.logprobs = policy.logprobs.to(at::kDouble);
  if (!baselines.first_pass.defined()) baselines.first_pass = terms.logprobs;
  terms.first_pass = baselines.first_pass;
  if (baselines.reference.defined()) terms.reference = baselines.reference.to(at::kDouble);
  const TokenLoss loss = ComputeLoss(context_.spec, terms);
  if (packed.has_gradient) {
    policy.grad_hidden.mul_(loss.gradient.to(at::kFloat).unsqueeze(1));
    model.decoder.Backward(input, std::move(tape), policy.grad_hidden, gradient);
  }
  const at::Tensor gap = terms.logprobs.sub(terms.sampler).abs_();
  return at::stack({loss.loss, loss.kl, policy.entropy.to(at::kDouble), gap, gap.exp(),
                    loss.clipped_low, loss.clipped_high})
      .sum(1);
}

absl::StatusOr<v1::LossSums> GradientPass::Run(int iteration, const at::Tensor& gradient,
                                               const std::function<bool()>& interrupted) {
  v1::LossSums sums;
  at::Tensor totals;
  for (int index = 0; index < work_.micro_batches_size(); ++index) {
    ASSIGN_OR_RETURN(Packed packed, Pack(index, iteration));
    packed.input.interrupted = interrupted;
    sums.set_tokens(sums.tokens() + static_cast<double>(packed.targets.numel()));
    const at::Tensor part = Compute(std::move(packed), baselines_[index], gradient);
    if (interrupted()) return absl::CancelledError("the step was interrupted");
    totals = totals.defined() ? totals.add_(part) : part;
  }
  if (!totals.defined()) return sums;
  totals = totals.cpu();
  const double* next = totals.const_data_ptr<double>();
  using Sums = v1::LossSums;
  for (const auto set : {&Sums::set_loss, &Sums::set_kl, &Sums::set_entropy, &Sums::set_gap,
                         &Sums::set_exp_gap, &Sums::set_clipped_low, &Sums::set_clipped_high}) {
    (sums.*set)(*next++);
  }
  return sums;
}

}  // namespace cohort
