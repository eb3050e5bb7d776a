#include "learner/rank/gradient.h"

#include <ATen/ops/stack.h>

#include "absl/time/clock.h"
#include "data/model_input/model_input.h"
#include "job/methods.h"
#include "runtime/base/host.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"

namespace cohort {
namespace {

absl::Status Interrupted() { return absl::CancelledError("the step was interrupted"); }

}  // namespace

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
        return ToModelPrompt(work_.prompts(prompt).prompt(), context_.model);
      });
    }
  }
}

absl::Status GradientPass::AwaitPrompts(const v1::MicroBatch& batch) {
  std::map<const v1::TrainingSample*, std::future<absl::StatusOr<ModelPrompt>>> with_images;
  for (const v1::MicroBatch::Part& part : batch.parts()) {
    for (const v1::TrainingSample& sample : part.samples()) {
      if (sample.images().empty()) continue;
      with_images[&sample] = image_decoders_.Run([this, &sample] {
        v1::Prompt path;
        *path.mutable_token_ids() = sample.token_ids();
        *path.mutable_images() = sample.images();
        return ToModelPrompt(path, context_.model);
      });
    }
  }
  branches_.clear();
  for (auto& [sample, decoding] : with_images) {
    ASSIGN_OR_RETURN(branches_[sample], decoding.get());
  }
  for (const v1::MicroBatch::Part& part : batch.parts()) {
    if (auto& decoding = decoding_[part.prompt()]; decoding.valid()) {
      ASSIGN_OR_RETURN(prompts_[part.prompt()], decoding.get());
    }
  }
  return absl::OkStatus();
}

GradientPass::Targets GradientPass::TargetsOf(const v1::MicroBatch& batch, int iteration) const {
  const v1::JobSpec& spec = context_.spec;
  std::vector<int64_t> rows, ids, samples, lengths, dropout_keys;
  std::vector<float> sampler;
  std::vector<double> advantages, weights;
  bool has_gradient = false;
  // Every row gets a key, so their number is that of the rows so far.
  const auto add_rows = [&](uint64_t key, int first, int end) {
    for (int i = first; i < end; ++i) dropout_keys.push_back(static_cast<int64_t>(Derive(key, i)));
  };
  for (const v1::MicroBatch::Part& part : batch.parts()) {
    const v1::TrainingPrompt& prompt = work_.prompts(part.prompt());
    for (const int target : prompt.targets()) {
      rows.push_back(std::ssize(dropout_keys) + target - 1);
      ids.push_back(prompt.prompt().token_ids(target));
      weights.push_back(prompt.target_weight());
      has_gradient = true;
    }
    const uint64_t key = RandomKey(spec.seed(), Stream::kDropout, prompt.serial(), iteration);
    const int prefix = prompts_[part.prompt()].prefix_length();
    add_rows(Derive(key, 0), 0, prefix);
    for (const v1::TrainingSample& sample : part.samples()) {
      const int length = sample.token_ids_size();
      const int count = sample.logprobs_size();
      for (int i = 0; i < count; ++i) {
        const int target = sample.targets().empty() ? i : sample.targets(i);
        rows.push_back(std::ssize(dropout_keys) + target);
        ids.push_back(sample.token_ids(target));
      }
      // A sample's first row is the prompt's last token, whose mask all samples share.
      add_rows(Derive(key, 0), prefix, prefix + 1);
      add_rows(Derive(key, sample.index() + 1), prefix + 1, prefix + length);
      sampler.insert(sampler.end(), sample.logprobs().begin(), sample.logprobs().end());
      advantages.insert(advantages.end(), count, sample.advantage());
      weights.insert(weights.end(), count, sample.weight());
      samples.insert(samples.end(), count, std::ssize(lengths));
      lengths.push_back(count);
      has_gradient |=
          sample.weight() != 0 && (sample.advantage() != 0 || LearnsFromFlatGroups(spec));
    }
  }
  const at::Device device = context_.model.device();
  Targets targets{.ids = Upload(ids, device),
                  .rows = Upload(rows, device),
                  .loss = {.weight = Upload(weights, device)},
                  .has_gradient = has_gradient && !work_.held_out(),
                  .before_update = iteration == 0};
  if (spec.lora().lora_dropout() > 0 && !work_.held_out())
    targets.dropout_keys = Upload(dropout_keys, device);
  if (lengths.empty()) return targets;
  targets.loss.sampler = Upload(sampler, device).to(at::kDouble);
  targets.loss.advantage = Upload(advantages, device);
  targets.loss.sample = Upload(samples, device);
  targets.loss.lengths = Upload(lengths, device).to(at::kDouble);
  return targets;
}

DecoderInput GradientPass::Pack(RowPacker& packer, bool is_policy, const v1::MicroBatch& batch,
                                const Targets& targets,
                                const std::function<bool()>& interrupted) const {
  std::vector<RowPacker::Prefix> prefixes;
  for (const v1::MicroBatch::Part& part : batch.parts()) {
    prefixes.push_back(packer.AddPrefix(prompts_[part.prompt()]));
    if (is_policy) packer.AddRouting(work_.prompts(part.prompt()).routing());
    for (const v1::TrainingSample& sample : part.samples()) {
      packer.AddSample({sample.token_ids().data(), static_cast<size_t>(sample.token_ids_size())},
                       sample.images().empty() ? std::span<const ModelPrompt::Image>()
                                               : branches_.at(&sample).images);
      if (is_policy) packer.AddRouting(sample.routing());
    }
  }
  DecoderInput input = packer.Finish(/*training=*/is_policy);
  if (is_policy && targets.before_update && context_.prompts != nullptr)
    input.lora.kept = context_.prompts->Find(prefixes, work_.policy_version());
  input.output_rows = targets.rows;
  input.interrupted = interrupted;
  return input;
}

kernels::TokenLogProbs GradientPass::LogProbs(const Model& model, const DecoderInput& input,
                                              const Targets& targets, Decoder::Tape* tape) const {
  const at::Tensor hidden = model.decoder.Forward(input, tape);
  if (input.interrupted()) return {};
  // A row's answer was not drawn by the sampler, so its temperature and its bans do not apply.
  const kernels::LogitOptions options =
      MethodOf(context_.spec).samples
          ? model.Logits(context_.spec.temperature())
          : kernels::LogitOptions{.softcap = model.config.logit_softcap};
  return model.LogProbs(hidden, targets.ids, options, tape != nullptr);
}

GradientPass::BatchSums GradientPass::Compute(int index, Targets targets,
                                              const at::Tensor& gradient,
                                              const std::function<bool()>& interrupted) {
  const Model& model = context_.model;
  const v1::MicroBatch& batch = work_.micro_batches(index);
  Baselines& baselines = baselines_[index];
  // Each other pass goes first, so that its input is gone before the policy's is made.
  const auto frozen = [&](const Model& base, const AdapterWeights* adapter) {
    RowPacker packer(base, adapter);
    const DecoderInput input = Pack(packer, /*is_policy=*/false, batch, targets, interrupted);
    return LogProbs(base, input, targets, nullptr).logprobs;
  };
  if (context_.teacher != nullptr && !baselines.teacher.defined())
    baselines.teacher = frozen(*context_.teacher, context_.teacher_adapter);
  if (context_.spec.beta() > 0 && !baselines.reference.defined())
    baselines.reference = frozen(model, context_.reference);

  RowPacker packer(model, &context_.policy);
  DecoderInput input = Pack(packer, /*is_policy=*/true, batch, targets, interrupted);
  input.lora.dropout_keys = targets.dropout_keys;
  BatchSums sums;
  if (input.lora.kept != nullptr) {
    for (const KeptProducts::Run& run : input.lora.kept->runs) sums.kept_prompt_tokens += run.count;
  }
  const int recomputed = context_.plan.RecomputedLayers(model.config, input.tokens.numel());
  const bool offload = recomputed > 0 && context_.plan.offloads;
  Decoder::Tape tape{.recomputed = recomputed, .offload = offload};
  const kernels::TokenLogProbs policy =
      LogProbs(model, input, targets, targets.has_gradient ? &tape : nullptr);
  if (interrupted()) return {};

  LossInput& terms = targets.loss;
  terms.first_pass = terms.logprobs = policy.logprobs.to(at::kDouble);
  if (baselines.first_pass.defined()) terms.first_pass = baselines.first_pass;
  if (context_.spec.num_iterations() > 1) baselines.first_pass = terms.first_pass;
  if (baselines.reference.defined()) terms.reference = baselines.reference.to(at::kDouble);
  if (baselines.teacher.defined()) terms.teacher = baselines.teacher.to(at::kDouble);
  const TokenLoss loss = ComputeLoss(ToLossOptions(context_.spec), terms);
  if (targets.has_gradient) {
    policy.grad_hidden.mul_(loss.gradient.to(at::kFloat).unsqueeze(1));
    const std::vector<at::Tensor> grad_features =
        model.decoder.Backward(input, std::move(tape), policy.grad_hidden, gradient);
    packer.TowerBackward(grad_features, gradient);
    // Pinned memory is free only once the device has got here, so the next would take as much
    // again.
    if (offload) Synchronize(model.device());
  }
  sums.terms = at::stack({loss.loss, loss.kl, policy.entropy.to(at::kDouble), loss.gap,
                          loss.gap.exp(), loss.clipped_low, loss.clipped_high, loss.teacher_kl})
                   .sum(1);
  return sums;
}

absl::Status GradientPass::Agreed(const absl::Status& own) const {
  const Model& model = context_.model;
  const bool any = model.decoder.shards().Any(!own.ok(), model.options);
  return any && own.ok() ? Interrupted() : own;
}

absl::StatusOr<v1::LossSums> GradientPass::Run(int iteration, const at::Tensor& gradient,
                                               const std::function<bool()>& interrupted,
                                               absl::Time pause) {
  auto [first, sums, totals] = std::exchange(paused_, {});
  // Shards stop only between micro-batches, where they can agree to.
  const auto within = [&] { return context_.model.config.shard.count == 1 && interrupted(); };
  const bool is_last = work_.held_out() || iteration + 1 == context_.spec.num_iterations();
  for (int index = first; index < work_.micro_batches_size(); ++index) {
    if (index > first && absl::Now() > pause) {
      Synchronize(context_.model.device());
      paused_ = {index, sums, totals};
      sums.set_paused(true);
      return sums;
    }
    const v1::MicroBatch& batch = work_.micro_batches(index);
    RETURN_IF_ERROR(Agreed(interrupted() ? Interrupted() : AwaitPrompts(batch)));
    Targets targets = TargetsOf(batch, iteration);
    sums.set_tokens(sums.tokens() + static_cast<double>(targets.ids.numel()));
    const BatchSums part = Compute(index, std::move(targets), gradient, within);
    if (within()) return Interrupted();
    totals = totals.defined() ? totals.add_(part.terms) : part.terms;
    sums.set_kept_prompt_tokens(sums.kept_prompt_tokens() +
                                static_cast<double>(part.kept_prompt_tokens));
    if (!is_last) continue;
    baselines_[index] = {};
    for (const v1::MicroBatch::Part& done : batch.parts()) {
      if (last_use_[done.prompt()] == index) prompts_[done.prompt()] = {};
    }
  }
  if (!totals.defined()) return sums;
  totals = totals.cpu();
  const double* next = totals.const_data_ptr<double>();
  using Sums = v1::LossSums;
  for (const auto set :
       {&Sums::set_loss, &Sums::set_kl, &Sums::set_entropy, &Sums::set_gap, &Sums::set_exp_gap,
        &Sums::set_clipped_low, &Sums::set_clipped_high, &Sums::set_teacher_kl}) {
    (sums.*set)(*next++);
  }
  return sums;
}

}  // namespace cohort
