#include "model/config/layers.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "kernels/scratch.h"
#include "model/config/rope.h"

namespace cohort {
namespace {

constexpr const char* kFull = "full_attention";
constexpr const char* kSliding = "sliding_attention";
constexpr const char* kLinear = "linear_attention";

std::string LayerType(const Fields& text, int layer, int layers) {
  const bool is_hybrid = text.Get("cohort_attention_gate", false);
  if (layer + 1 == layers && text.Get("cohort_gemma4", false)) return kFull;
  if (text.Has("layer_types")) {
    const auto types = text.Get<std::vector<std::string>>("layer_types");
    if (layer >= std::ssize(types)) throw ConfigError("layer_types has too few entries");
    if (types[layer] != kFull && types[layer] != (is_hybrid ? kLinear : kSliding))
      throw ConfigError("the layer type '", types[layer], "' is not supported");
    return types[layer];
  }
  if (is_hybrid) return (layer + 1) % text.Size("full_attention_interval") != 0 ? kLinear : kFull;
  if (text.Get("cohort_gemma", false))
    return (layer + 1) % text.Size("sliding_window_pattern") != 0 ? kSliding : kFull;
  const int first = text.Has("cohort_mixture") ? 0 : text.Get("max_window_layers", 0);
  return text.Get("use_sliding_window", false) && layer >= first ? kSliding : kFull;
}

DeltaNetConfig ParseDeltaNet(const Fields& text) {
  const DeltaNetConfig config = {
      text.Size("linear_num_key_heads", /*most=*/1024),
      text.Size("linear_num_value_heads", /*most=*/1024),
      text.Size("linear_key_head_dim", /*most=*/1024),
      text.Size("linear_value_head_dim", /*most=*/1024),
      text.Size("linear_conv_kernel_dim", /*most=*/kernels::kMostDeltaHistory + 1) - 1};
  if (config.value_heads % config.key_heads != 0)
    throw ConfigError("linear_num_value_heads is no multiple of linear_num_key_heads");
  if (config.history == 0) throw ConfigError("linear_conv_kernel_dim must be at least 2");
  return config;
}

MixtureConfig MixtureOf(const Fields& text, const char* chosen) {
  const int experts =
      text.Size(text.Has("num_local_experts") ? "num_local_experts" : "num_experts", /*most=*/4096);
  return {experts, text.Size(chosen, /*most=*/experts), text.Size("moe_intermediate_size"),
          /*shared_inner=*/0, /*renormalize=*/true};
}

void ParseQwenMixture(const Fields& text, ModelConfig& config) {
  config.mixture = MixtureOf(text, "num_experts_per_tok");
  if (text.Get<std::string>("cohort_mixture") != "plain") {
    config.mixture.shared_inner = text.Size("shared_expert_intermediate_size");
    for (LayerConfig& layer : config.layers) layer.feed_forward = PartType::kMixture;
    return;
  }
  config.mixture.renormalize = text.Get("norm_topk_prob", false);
  const auto dense = text.Get("mlp_only_layers", std::vector<int>());
  const int step = text.Has("decoder_sparse_step") ? text.Size("decoder_sparse_step") : 1;
  for (int i = step - 1; i < std::ssize(config.layers); i += step) {
    if (std::ranges::count(dense, i) == 0) config.layers[i].feed_forward = PartType::kMixture;
  }
}

// Published configs give these for all full layers, and transformers 5 saves them by layer.
void ParseGemma4Heads(const Fields& text, int index, LayerConfig& layer) {
  layer.values_from_keys = layer.window == 0 && text.Get("attention_k_eq_v", false);
  if (!text.Has("per_layer_config")) {
    if (layer.window == 0) layer.head_dim = text.Size("global_head_dim", /*most=*/1024);
    if (layer.values_from_keys && text.Has("num_global_key_value_heads"))
      layer.kv_heads = text.Size("num_global_key_value_heads");
    return;
  }
  const Fields all(text.Get<Json>("per_layer_config"));
  for (const auto& [key, value] : all.json().items()) {
    if (int number = 0; !absl::SimpleAtoi(key, &number) || number != index) continue;
    const Fields own(value);
    if (own.Has("head_dim")) layer.head_dim = own.Size("head_dim", /*most=*/1024);
    if (own.Has("num_key_value_heads")) layer.kv_heads = own.Size("num_key_value_heads");
    if (value.size() > value.count("head_dim") + value.count("num_key_value_heads"))
      throw ConfigError("per_layer_config may give only head_dim and num_key_value_heads");
  }
}

void ParseGemma4(const Fields& text, ModelConfig& config) {
  config.value_norm = config.layer_scalars = true;
  if (text.Get("hidden_size_per_layer_input", 0) != 0) {
    config.layer_input_size = text.Size("hidden_size_per_layer_input", /*most=*/1 << 16);
    if (text.Get("vocab_size_per_layer_input", 262144) != config.vocab_size)
      throw ConfigError("vocab_size_per_layer_input differs from vocab_size");
  }
  if (text.Get("enable_moe_block", false)) config.mixture = MixtureOf(text, "top_k_experts");
  const int64_t first_sharing = std::ssize(config.layers) - text.Get("num_kv_shared_layers", 0);
  std::optional<int> last_of_kind[2];
  for (int i = 0; i < std::ssize(config.layers); ++i) {
    LayerConfig& layer = config.layers[i];
    ParseGemma4Heads(text, i, layer);
    if (config.mixture.experts > 0) layer.feed_forward = PartType::kMlpAndMixture;
    std::optional<int>& last = last_of_kind[layer.window > 0];
    if (last &&
        (config.HeadDim(i) != config.HeadDim(*last) || config.KvHeads(i) != config.KvHeads(*last)))
      throw ConfigError("layers of one type have heads of different sizes");
    if (i < first_sharing) {
      last = i;
      continue;
    }
    if (!last) throw ConfigError("num_kv_shared_layers leaves a layer without keys to read");
    layer.kv_layer = last;
    if (text.Get("use_double_wide_mlp", false))
      layer.intermediate_size = 2 * config.intermediate_size;
  }
}

}  // namespace

void ParseLayers(const Fields& text, ModelConfig& config) {
  const bool two_ropes = text.Has("rope_local_base_freq");
  const int layers = text.Size("num_hidden_layers", /*most=*/1024);
  for (int i = 0; i < layers; ++i) {
    LayerConfig& layer = config.layers.emplace_back();
    const std::string type = LayerType(text, i, layers);
    if (type == kSliding) layer = {text.Size("sliding_window"), two_ropes ? 1 : 0};
    if (type != kLinear) continue;
    layer.mixer = PartType::kDeltaNet;
    config.delta_net = ParseDeltaNet(text);
  }
  if (text.Has("cohort_mixture")) ParseQwenMixture(text, config);
  const auto is_mixture = [](const LayerConfig& l) { return l.feed_forward == PartType::kMixture; };
  if (!std::ranges::all_of(config.layers, is_mixture))
    config.intermediate_size = text.Size("intermediate_size");
  if (text.Get("cohort_gemma4", false)) ParseGemma4(text, config);

  std::vector<int> head_dims(two_ropes ? 2 : 1, config.head_dim);
  for (int i = 0; i < layers; ++i) {
    const int dim = head_dims[config.layers[i].rope] = config.HeadDim(i);
    if (config.num_heads % config.KvHeads(i) != 0)
      throw ConfigError("num_attention_heads is no multiple of num_key_value_heads");
    if (dim <= 0 || dim > 1024 || dim % 2 != 0)
      throw ConfigError("head_dim is ", dim, ", but must be even and at most 1,024");
  }
  for (size_t i = 0; i < head_dims.size(); ++i)
    config.ropes.push_back(ParseRope(text, /*sliding=*/i > 0, head_dims[i], config));
}

}  // namespace cohort
