// Maps a checkpoint's tensor names onto the decoder.

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "model/decoder/decoder.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

absl::StatusOr<kernels::Norm> LoadNorm(const ModelConfig& config, const std::string& name,
                                       int width, WeightSource& weights) {
  ASSIGN_OR_RETURN(at::Tensor weight, weights.Get(name + ".weight", {width}));
  return kernels::Norm{std::move(weight), config.norm_epsilon, config.norm_offset};
}

absl::Status LoadLinear(const ModelConfig& config, const std::string& prefix, WeightSource& weights,
                        Linear& linear) {
  const bool has_bias = linear.projection == kQkv               ? config.qkv_bias
                        : linear.projection == kAttentionOutput ? config.output_bias
                                                                : config.mlp_bias;
  std::vector<at::Tensor> matrices;
  std::vector<at::Tensor> biases;
  for (const LinearModule& module : LinearModules(config)) {
    if (module.projection != linear.projection) continue;
    const std::string name = absl::StrCat(prefix, module.parent, ".", module.name);
    ASSIGN_OR_RETURN(matrices.emplace_back(),
                     weights.Get(name + ".weight", {module.outputs, module.inputs}));
    if (!has_bias) continue;
    ASSIGN_OR_RETURN(biases.emplace_back(), weights.Get(name + ".bias", {module.outputs}));
  }
  linear.weight = matrices.size() == 1 ? matrices.front() : at::cat(matrices);
  if (has_bias) linear.bias = at::cat(biases);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Decoder::Layer> Decoder::LoadLayer(const ModelConfig& config, int index,
                                                  WeightSource& weights) {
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
    RETURN_IF_ERROR(LoadLinear(config, prefix, weights, layer.linear[projection]));
  }
  return layer;
}

absl::StatusOr<Decoder> Decoder::Load(const ModelConfig& published, WeightSource& weights) {
  Decoder decoder;
  ModelConfig& config = decoder.config_ = published;
  // A model with a tower is saved under its module names or under older ones.
  if (weights.Has(config.module_prefix + "norm.weight"))
    config.tensor_prefix = config.module_prefix;
  const std::array<int64_t, 2> table = {config.vocab_size, config.hidden_size};
  ASSIGN_OR_RETURN(decoder.embeddings_,
                   weights.Get(config.tensor_prefix + "embed_tokens.weight", table));
  decoder.output_weight_ = decoder.embeddings_;
  if (!config.tied_embeddings) {
    const char* const nested = "language_model.lm_head.weight";
    ASSIGN_OR_RETURN(decoder.output_weight_,
                     weights.Get(weights.Has(nested) ? nested : "lm_head.weight", table));
  }
  // Gemma was trained with this factor rounded to the type of its weights.
  decoder.embedding_scale_ =
      at::tensor(config.embedding_scale).to(weights.options().dtype()).item<double>();
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    ASSIGN_OR_RETURN(decoder.layers_.emplace_back(), LoadLayer(config, index, weights));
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

}  // namespace cohort
