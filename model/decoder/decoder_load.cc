// Maps a checkpoint's tensor names onto the decoder.

#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>

#include "model/decoder/decoder.h"
#include "model/lora/base_weights.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// By PartType.
constexpr std::array kLoaders = {LoadAttention, LoadDeltaNet,      LoadMlp,
                                 LoadMixture,   LoadMlpAndMixture, LoadLayerInput};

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

absl::StatusOr<at::Tensor> Part::Source::LoadShared(const std::string& name,
                                                    at::IntArrayRef sizes) const {
  if (!shared.contains(name)) {
    ASSIGN_OR_RETURN(shared[name], weights.Get(config.tensor_prefix + name, sizes));
  }
  return shared[name];
}

std::string Part::Source::Name(const std::string& rest) const {
  return absl::StrCat(config.tensor_prefix, "layers.", layer, ".", rest);
}

absl::Status Decoder::LoadBlock(const PartShape& shape, WeightSource& weights,
                                std::map<std::string, at::Tensor>& shared) {
  Part::Source source = {config_, shape, shape.layer, weights, shared, *shards_};
  for (const LinearSite& site : shape.sites) {
    const int index = static_cast<int>(matrices_.size());
    ASSIGN_OR_RETURN(Linear linear, Linear::Load(config_, index, site, room_, weights));
    matrices_.push_back(linear.with_room());
    source.linears.push_back(std::move(linear));
  }
  if (shape.cached > 0 || shape.state > 0) last_cached_layer_ = shape.layer;
  Block& block = blocks_.emplace_back();
  ASSIGN_OR_RETURN(block.part, kLoaders[static_cast<int>(shape.type)](source));
  const int width = config_.hidden_size;
  if (shape.type == PartType::kLayerInput) {
    ASSIGN_OR_RETURN(block.output_norm, source.LoadNorm("post_per_layer_input_norm", width));
    return absl::OkStatus();
  }
  const bool is_mixer = shape.type == config_.layers[shape.layer].mixer;
  // "post_attention" names another norm where there are four.
  const char* const second =
      config_.output_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm";
  if (shape.type == PartType::kMlpAndMixture) {
    // Its branches have norms of their own, which differ only in their weights.
    block.norm = {at::ones({width}, weights.options()), config_.norm_epsilon};
  } else {
    ASSIGN_OR_RETURN(block.norm, source.LoadNorm(is_mixer ? "input_layernorm" : second, width));
  }
  if (!config_.output_norms) return absl::OkStatus();
  const char* const after = is_mixer ? "post_attention_layernorm" : "post_feedforward_layernorm";
  ASSIGN_OR_RETURN(block.output_norm, source.LoadNorm(after, width));
  return absl::OkStatus();
}

absl::StatusOr<Decoder> Decoder::Load(const ModelConfig& published, const AdapterRoom& room,
                                      WeightSource& weights,
                                      std::shared_ptr<const ShardGroup> shards) {
  Decoder decoder;
  decoder.shards_ = std::move(shards);
  decoder.room_ = room;
  ModelConfig& config = decoder.config_ = published;
  config.tensor_prefix = TensorPrefix(config, weights);
  const Cut table = {
      config.vocab_size, config.hidden_size, {config.OwnIds()}, {0, config.hidden_size}};
  decoder.options_ = weights.options();
  ASSIGN_OR_RETURN(decoder.embeddings_,
                   weights.GetPart(config.tensor_prefix + "embed_tokens.weight", table));
  ASSIGN_OR_RETURN(const std::optional<std::string> head, OwnHead(config, weights));
  if (head) {
    ASSIGN_OR_RETURN(const at::Tensor own, weights.GetPart(*head, table));
    decoder.output_weight_ = kernels::Pack(own);
  } else {
    decoder.output_weight_ = decoder.embeddings_ =
        kernels::Pack(std::get<at::Tensor>(decoder.embeddings_));
  }
  // Gemma was trained with this factor rounded to the type of its weights.
  decoder.embedding_scale_ =
      at::tensor(config.embedding_scale).to(weights.options().dtype()).item<double>();
  std::map<std::string, at::Tensor> shared;
  for (const PartShape& shape : PartShapes(config))
    RETURN_IF_ERROR(decoder.LoadBlock(shape, weights, shared));
  ASSIGN_OR_RETURN(decoder.last_norm_, LoadNorm(config, "norm", config.hidden_size, weights));
  const at::Device device = weights.options().device();
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    if (config.layer_scalars) {
      const std::string name =
          absl::StrCat(config.tensor_prefix, "layers.", layer, ".layer_scalar");
      ASSIGN_OR_RETURN(const at::Tensor scalar, weights.GetPlain(name, {1}));
      decoder.layer_scalars_.push_back(scalar.item<double>());
    }
    // The pairs that do not turn get an angle of 0 and an amplitude of 1.
    RopeConfig rope = config.ropes[config.layers[layer].rope];
    std::vector<float> amplitudes(rope.frequencies.size(), rope.amplitude);
    amplitudes.resize(config.HeadDim(layer) / 2, 1);
    rope.frequencies.resize(amplitudes.size());
    rope.axes.resize(amplitudes.size());
    decoder.ropes_[config.layers[layer].rope] = {
        at::tensor(rope.frequencies).to(device), at::tensor(rope.axes).to(device),
        rope.amplitude != 1 ? at::tensor(amplitudes).to(device) : at::Tensor()};
  }
  return decoder;
}

AdapterWeights Decoder::NewAdapter(const LoraConfig& lora, Role role) const {
  if (role == Role::kApart) return {config_, lora, options_};
  const bool learner = role == Role::kLearner;
  AdapterSlot slot{.room = room_, .before = learner && room_.sampler, .backward = learner};
  if (role == Role::kSamplerInTurn && room_.learner && !room_.sampler) {
    slot.matrices = matrices_;
    slot.backward = slot.follows = true;
  } else if ((learner ? room_.learner : room_.sampler) && !(*taken_)[slot.before].exchange(true)) {
    slot.matrices = matrices_;
    slot.lease = {nullptr, [taken = taken_, side = slot.before](void*) { (*taken)[side] = false; }};
  }
  return {config_, lora, options_, std::move(slot)};
}

}  // namespace cohort
