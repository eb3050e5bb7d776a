#include "rollout/engine/engine.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <sys/mman.h>

#include <algorithm>

#include "runtime/base/hash.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "runtime/device/device.h"

namespace cohort {
namespace {

// On a CPU, only the pages that come to be used take memory.
at::Tensor LazyZeros(at::IntArrayRef shape, const at::TensorOptions& options) {
  if (!options.device().is_cpu()) return at::zeros(shape, options);
  const size_t bytes = c10::multiply_integers(shape) * options.dtype().itemsize();
  void* const data =
      ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  TORCH_CHECK(data != MAP_FAILED, "out of memory for the KV cache. Lower kv_cache_tokens.");
  return at::from_blob(data, shape, [bytes](void* mapped) { ::munmap(mapped, bytes); }, options);
}

std::vector<kernels::KvPages> NewCache(const Model& model, int pages) {
  const std::array<int64_t, 4> shape = {pages + 1, model.config.num_kv_heads, kernels::kPageTokens,
                                        model.config.head_dim};
  std::vector<kernels::KvPages> cache(model.config.layers.size());
  for (kernels::KvPages& layer : cache) {
    layer = {LazyZeros(shape, model.options), LazyZeros(shape, model.options)};
  }
  return cache;
}

std::span<const int32_t> Tokens(const v1::Sample& sample) {
  return {sample.token_ids().data(), static_cast<size_t>(sample.token_ids_size())};
}

}  // namespace

Engine::Engine(std::shared_ptr<const Model> model, const LoraConfig& lora, const v1::JobSpec& spec,
               const Scheduler::Options& size, bool pad_batches)
    : model_(std::move(model)),
      stop_strings_(spec.stop_strings().begin(), spec.stop_strings().end()),
      forced_lengths_(spec.benchmark().completion_lengths().begin(),
                      spec.benchmark().completion_lengths().end()),
      adapter_(model_->config, lora, model_->options),
      cache_(NewCache(*model_, size.pages)),
      scheduler_(size),
      runner_(*model_, adapter_, cache_, size.max_rows, pad_batches) {}

void Engine::SetAdapter(const at::Tensor& flat, int version) {
  adapter_.Load(flat);
  Synchronize(model_->device());  // `flat` belongs to another stream, and may be freed next.
  version_ = version;
}

absl::Status Engine::Add(Request request) {
  const int prefix = request.prompt.prefix_length();
  if (!scheduler_.Fits(prefix, request.sampling.max_tokens())) {
    return InputError("a prompt of ", WithCommas(prefix + 1),
                      " tokens and its completion do not fit "
                      "in the KV cache. Set max_prompt_length, or raise kv_cache_tokens.");
  }
  scheduler_.Add(request.id, Checksum(request.sampling.SerializeAsString()), prefix,
                 request.sampling.samples());
  Active& active = active_[request.id];
  active.last_position = LastPosition(model_->config, request.prompt);
  active.result.set_id(request.id);
  for (int i = 0; i < request.sampling.samples(); ++i) active.result.add_samples();
  active.request = std::move(request);
  return absl::OkStatus();
}

void Engine::Prefill(const std::vector<Scheduler::Prefill>& prefills) {
  RowPacker packer(*model_);
  std::vector<int64_t> slots;
  for (const auto& [group, cache_prefix, resumed] : prefills) {
    Active& active = active_.at(group->id);
    packer.AddPrefix(active.request.prompt);
    active.request.prompt.features.clear();
    if (cache_prefix) active.prefix_version = version_;
    for (int i = 0; i < group->prefix_length; ++i) {
      slots.push_back(cache_prefix ? SlotOf(group->prefix_pages, i) : 0);
    }
    for (const int index : resumed) {
      packer.AddSample(Tokens(active.result.samples(index)));
      const Scheduler::Sample& sample = group->samples[index];
      for (int i = 0; i < sample.generated; ++i) slots.push_back(SlotOf(sample.pages, i));
    }
  }
  DecoderInput input = packer.Finish();
  input.cache = cache_;
  input.slots = Upload(slots, model_->device());
  input.lora.weights = &adapter_;
  model_->decoder.Forward(input);
}

bool Engine::Stops(const v1::Sample& sample, int index) const {
  const std::span<const int32_t> tokens = Tokens(sample);
  if (!forced_lengths_.empty()) {
    return std::ssize(tokens) >= forced_lengths_[index % forced_lengths_.size()];
  }
  const std::vector<int32_t>& ends = model_->config.end_token_ids;
  if (std::ranges::find(ends, tokens.back()) != ends.end()) return true;
  return std::ranges::any_of(stop_strings_, [&](const std::string& stop) {
    // A token has at least one byte, and a few more tokens complete a character that was cut.
    const auto tail = tokens.last(std::min(tokens.size(), stop.size() + 4));
    return model_->tokenizer->Decode(tail, /*skip_special_tokens=*/false).find(stop) !=
           std::string::npos;
  });
}

absl::StatusOr<std::vector<v1::Group>> Engine::Step() {
  std::vector<v1::Group> ended;
  const Scheduler::Step step = scheduler_.Plan();
  if (step.rows.empty()) return ended;
  if (!step.prefills.empty()) Prefill(step.prefills);

  std::vector<DecodeRunner::Row> rows;
  std::vector<Active*> owners;
  for (const auto& [group, index] : step.rows) {
    Active& active = active_.at(group->id);
    const Scheduler::Sample& sample = group->samples[index];
    rows.push_back(
        {.token = sample.generated == 0 ? active.request.prompt.tokens.back()
                                        : Tokens(active.result.samples(index)).back(),
         .position = active.last_position + sample.generated,
         .random_key = Derive(Derive(active.request.random_key, index), sample.generated),
         .starts_group = owners.empty() || owners.back() != &active,
         .prefix_length = group->prefix_length,
         .own_length = sample.generated + 1,
         .prefix_pages = group->prefix_pages,
         .own_pages = sample.pages});
    owners.push_back(&active);
  }
  const kernels::Samples& sampled = runner_.Run(rows, owners.front()->request.sampling);
  const auto* const tokens = sampled.tokens.const_data_ptr<int64_t>();
  const auto* const logprobs = sampled.logprobs.const_data_ptr<float>();

  for (size_t i = 0; i < rows.size(); ++i) {
    if (tokens[i] < 0) {
      return InputError(
          "the logits under policy version ", version_, " are not finite. ",
          version_ == 0 ? "The model's weights are damaged." : "Lower learning_rate.");
    }
    Active& active = *owners[i];
    const int index = step.rows[i].sample;
    v1::Sample& sample = *active.result.mutable_samples(index);
    if (sample.token_ids().empty())
      sample.set_policy_version(std::min(version_, active.prefix_version));
    sample.add_token_ids(static_cast<int32_t>(tokens[i]));
    sample.add_logprobs(logprobs[i]);
    const bool stops = Stops(sample, index);
    sample.set_truncated(!stops && sample.token_ids_size() == active.request.sampling.max_tokens());
    if (scheduler_.Advance(step.rows[i], stops || sample.truncated())) {
      active_.erase(ended.emplace_back(std::move(active.result)).id());
    }
  }
  generated_tokens_ += std::ssize(rows);
  return ended;
}

}  // namespace cohort
