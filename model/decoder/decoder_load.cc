// Maps a checkpoint's tensor names onto the decoder.

#include <ATen/ops/tensor.h>

#include "model/decoder/decoder.h"
#include "model/lora/base_weights.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// By PartType.
constexpr std::array kLoaders = {LoadAttention, LoadMlp};

absl::StatusOr<kernels::Norm> LoadNorm(const ModelConfig& config, const std::string& name,
                                       int width, WeightSource& weights) {
  ASSIGN_OR_RETURN(at::Tensor weight,
                   weights.Get(config.tensor_prefix + name + ".weight", {width}));
  return kernels::Norm{std::move(weight), config.norm_epsilon, config.norm_offset};
}

}  // namespace

absl::StatusOr<kernels::Norm> Part::Source::LoadNorm(const std::string& name, int width) const {
  return cohort::LoadNorm(config, absl::StrCat("layers.", layer, ".", name), width, weights);
}

absl::Status Decoder::LoadBlock(int layer, bool is_mixer, WeightSource& weights) {
  const PartType type = is_mixer ? config_.layers[layer].mixer : config_.layers[layer].feed_forward;
  Part::Source source = {config_, layer, weights};
  for (const LinearSite& site : ShapeOf(config_, layer, type).sites) {
    const int index = static_cast<int>(matrices_.size());
    ASSIGN_OR_RETURN(Linear linear, Linear::Load(config_, index, site, room_, weights));
    matrices_.push_back(linear.with_room());
    source.linears.push_back(std::move(linear));
  }
  Block& block = blocks_.emplace_back();
  ASSIGN_OR_RETURN(block.part, kLoaders[static_cast<int>(type)](source));
  // "post_attention" names another norm where there are four.
  const char* const second =
      config_.output_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm";
  ASSIGN_OR_RETURN(block.norm,
                   source.LoadNorm(is_mixer ? "input_layernorm" : second, config_.hidden_size));
  if (!config_.output_norms) return absl::OkStatus();
  const char* const after = is_mixer ? "post_attention_layernorm" : "post_feedforward_layernorm";
  ASSIGN_OR_RETURN(block.output_norm, source.LoadNorm(after, config_.hidden_size));
  return absl::OkStatus();
}

absl::StatusOr<Decoder> Decoder::Load(const ModelConfig& published, const AdapterRoom& room,
                                      WeightSource& weights) {
  Decoder decoder;
  decoder.room_ = room;
  ModelConfig& config = decoder.config_ = published;
  config.tensor_prefix = TensorPrefix(config, weights);
  const std::array<int64_t, 2> table = {config.vocab_size, config.hidden_size};
  ASSIGN_OR_RETURN(decoder.embeddings_,
                   weights.Get(config.tensor_prefix + "embed_tokens.weight", table));
  decoder.output_weight_ = decoder.embeddings_;
  ASSIGN_OR_RETURN(const std::optional<std::string> head, OwnHead(config, weights));
  if (head) {
    ASSIGN_OR_RETURN(decoder.output_weight_, weights.Get(*head, table));
  }
  // Gemma was trained with this factor rounded to the type of its weights.
  decoder.embedding_scale_ =
      at::tensor(config.embedding_scale).to(weights.options().dtype()).item<double>();
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    for (const bool is_mixer : {true, false})
      RETURN_IF_ERROR(decoder.LoadBlock(index, is_mixer, weights));
  }
  ASSIGN_OR_RETURN(decoder.last_norm_, LoadNorm(config, "norm", config.hidden_size, weights));
  const at::Device device = weights.options().device();
  for (const RopeConfig& rope : config.ropes) {
    decoder.ropes_.push_back(
        {at::tensor(rope.frequencies).to(device), at::tensor(rope.axes).to(device)});
  }
  return decoder;
}

AdapterWeights Decoder::NewAdapter(const LoraConfig& lora, Role role) const {
  const bool learner = role == Role::kLearner;
  AdapterSlot slot{.room = room_, .before = learner && room_.sampler, .backward = learner};
  if (role == Role::kSamplerInTurn && room_.learner && !room_.sampler) {
    slot.matrices = matrices_;
    slot.backward = slot.follows = true;
  } else if ((learner ? room_.learner : room_.sampler) && !(*taken_)[slot.before].exchange(true)) {
    slot.matrices = matrices_;
    slot.lease = {nullptr, [taken = taken_, side = slot.before](void*) { (*taken)[side] = false; }};
  }
  return {config_, lora, embeddings_.options(), std::move(slot)};
}

}  // namespace cohort
