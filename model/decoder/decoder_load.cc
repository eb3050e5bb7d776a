// Maps a checkpoint's tensor names onto the decoder.

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "model/decoder/decoder.h"
#include "model/lora/base_weights.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

absl::StatusOr<kernels::Norm> LoadNorm(const ModelConfig& config, const std::string& name,
                                       int width, WeightSource& weights) {
  ASSIGN_OR_RETURN(at::Tensor weight, weights.Get(name + ".weight", {width}));
  return kernels::Norm{std::move(weight), config.norm_epsilon, config.norm_offset};
}

}  // namespace

absl::Status Decoder::LoadLinear(const std::string& prefix, WeightSource& weights, Linear& linear) {
  const Projection projection = linear.projection;
  const bool has_bias = projection == kQkv               ? config_.qkv_bias
                        : projection == kAttentionOutput ? config_.output_bias
                                                         : config_.mlp_bias;
  const ProjectionShape shape = ProjectionShapes(config_)[projection];
  const at::Tensor& matrix = matrices_.emplace_back(
      at::empty({shape.outputs + room_.Below(projection),
                 room_.Before(projection) + shape.inputs + room_.After(projection)},
                weights.options()));
  linear.weight =
      matrix.narrow(0, 0, shape.outputs).narrow(1, room_.Before(projection), shape.inputs);
  std::vector<at::Tensor> biases;
  int64_t first_row = 0;
  for (const LinearModule& module : LinearModules(config_)) {
    if (module.projection != projection) continue;
    const std::string name = absl::StrCat(prefix, module.parent, ".", module.name);
    ASSIGN_OR_RETURN(const at::Tensor part,
                     weights.Get(name + ".weight", {module.outputs, module.inputs}));
    linear.weight.narrow(0, first_row, module.outputs).copy_(part);
    first_row += module.outputs;
    if (!has_bias) continue;
    ASSIGN_OR_RETURN(biases.emplace_back(), weights.Get(name + ".bias", {module.outputs}));
  }
  if (has_bias) linear.bias = at::cat(biases);
  return absl::OkStatus();
}

absl::StatusOr<Decoder::Layer> Decoder::LoadLayer(int index, WeightSource& weights) {
  const ModelConfig& config = config_;
  const std::string prefix = absl::StrCat(config.tensor_prefix, "layers.", index, ".");
  const auto norm = [&](const char* name, int width) {
    return LoadNorm(config, prefix + name, width, weights);
  };
  Layer layer;
  layer.heads = {config.num_heads, config.num_kv_heads, config.head_dim};
  layer.attention = {config.attention_scale, config.attention_softcap, config.layers[index].window};
  const int hidden = config.hidden_size;
  ASSIGN_OR_RETURN(layer.input_norm, norm("input_layernorm", hidden));
  if (config.output_norms) {
    ASSIGN_OR_RETURN(layer.attention_output_norm, norm("post_attention_layernorm", hidden));
    ASSIGN_OR_RETURN(layer.mlp_norm, norm("pre_feedforward_layernorm", hidden));
    ASSIGN_OR_RETURN(layer.mlp_output_norm, norm("post_feedforward_layernorm", hidden));
  } else {
    ASSIGN_OR_RETURN(layer.mlp_norm, norm("post_attention_layernorm", hidden));
  }
  if (config.qk_norm) {
    ASSIGN_OR_RETURN(layer.heads.q_norm, norm("self_attn.q_norm", config.head_dim));
    ASSIGN_OR_RETURN(layer.heads.k_norm, norm("self_attn.k_norm", config.head_dim));
  }
  for (int projection = 0; projection < kProjections; ++projection) {
    layer.linear[projection] = {index, static_cast<Projection>(projection)};
    RETURN_IF_ERROR(LoadLinear(prefix, weights, layer.linear[projection]));
  }
  return layer;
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
    ASSIGN_OR_RETURN(decoder.layers_.emplace_back(), decoder.LoadLayer(index, weights));
  }
  ASSIGN_OR_RETURN(decoder.last_norm_,
                   LoadNorm(config, config.tensor_prefix + "norm", config.hidden_size, weights));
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
