#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "model/config/cut.h"
#include "model/config/quantization.h"
#include "model/config/vision_family.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

// A rotary embedding, with any scaling already applied.
struct RopeConfig {
  std::vector<float>
      frequencies;  // For the first values of a head, which has twice as many or more.
  // Which of a position's axes (time, height, width) turns each frequency. All 0 for text models.
  std::vector<int64_t> axes;
  float amplitude = 1;  // Multiplies cos and sin.
};

// What a layer is made of. layer_shape.cc has each one's sizes, and model/decoder its code.
enum class PartType { kAttention, kDeltaNet, kMlp, kMixture, kMlpAndMixture, kLayerInput };

struct LayerConfig {
  int window = 0;  // A query sees keys with query - key < window. 0 is unlimited.
  int rope = 0;    // An index into ModelConfig::ropes.
  PartType mixer = PartType::kAttention;
  PartType feed_forward = PartType::kMlp;
  // These differ from layer to layer in Gemma 4. A size of 0 is the model's.
  int head_dim = 0;
  int kv_heads = 0;
  int intermediate_size = 0;
  std::optional<int> kv_layer;  // An earlier layer, whose keys and values this one reads.
  bool values_from_keys = false;
};

struct DeltaNetConfig {
  int key_heads = 0;  // 0 in a model without DeltaNet.
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int history = 0;  // The convolution's width less one.

  int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
};

struct MixtureConfig {
  int experts = 0;  // 0 in a model without any.
  int chosen = 0;   // For each token.
  int inner = 0;
  int shared_inner = 0;      // Of an expert that every token takes. 0 for none.
  bool renormalize = false;  // The chosen experts' weights add up to 1.

  int index_bytes() const { return experts > 256 ? 2 : 1; }
};

// Everything that tells one supported model from another.
struct ModelConfig {
  int HeadDim(int layer) const {
    return layers[layer].head_dim > 0 ? layers[layer].head_dim : head_dim;
  }
  int KvHeads(int layer) const {
    return layers[layer].kv_heads > 0 ? layers[layer].kv_heads : num_kv_heads;
  }
  bool is_recurrent() const { return delta_net.key_heads > 0; }
  // Of the experts that all layers chose for one token.
  int RoutingBytes() const {
    return static_cast<int>(layers.size()) * mixture.chosen * mixture.index_bytes();
  }

  const ModelConfig& Whole() const { return whole ? *whole : *this; }
  // The ids whose rows of the embedding and of the output layer this shard holds.
  Interval OwnIds() const {
    // Matrix products are fastest with a multiple of 8.
    const auto bound = [&](int64_t index) { return vocab_size * index / shard.count / 8 * 8; };
    const int64_t end = shard.index + 1 == shard.count ? vocab_size : bound(shard.index + 1);
    return {bound(shard.index), end - bound(shard.index)};
  }

  // In a shard's config, the heads and the feed-forward widths are its own.
  Shard shard;
  std::shared_ptr<const ModelConfig> whole;  // Null unless it is a shard's.

  std::string model_type;
  int vocab_size = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  int max_positions = 0;
  std::vector<LayerConfig> layers;
  std::vector<RopeConfig> ropes;

  float norm_epsilon = 0;
  float norm_offset = 0;  // Norms multiply by norm_offset + weight.
  float embedding_scale = 1;
  float attention_scale = 0;
  float attention_softcap = 0;  // 0 is none.
  float logit_softcap = 0;      // 0 is none.
  bool gelu = false;            // The gate's activation is tanh-GELU, not SiLU.
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  bool output_norms = false;    // The outputs of attention and MLP are normalised too.
  bool value_norm = false;      // Without a weight.
  bool attention_gate = false;  // q_proj also gives a sigmoid gate on attention's output.
  bool layer_scalars = false;   // Each layer ends by scaling the residual stream.
  int layer_input_size = 0;     // Of an embedding for each layer. 0 for none.
  DeltaNetConfig delta_net;
  MixtureConfig mixture;
  std::optional<Quantization> quantization;  // Of the layers' linear modules.

  // What stands before "layers.0" in a checkpoint's tensor names and in PEFT's module names.
  std::string tensor_prefix = "model.";
  std::string module_prefix = "model.";
  // A checkpoint need not have the tensors whose names hold one of these, and its fingerprint
  // leaves them out.
  std::vector<std::string> optional_tensors;

  // Any of these ends a completion.
  std::vector<int32_t> end_token_ids;
  std::shared_ptr<const VisionFamily> vision;  // Null for a text model.
};

// A checkpoint that is quantised already stays as it is.
inline ModelConfig AsLoaded(ModelConfig config, bool load_in_4bit) {
  if (load_in_4bit && !config.quantization) config.quantization = Quantization();
  return config;
}

// Takes config.json as transformers 4 or 5 writes it.
absl::StatusOr<ModelConfig> ParseModelConfig(const Json& config);

// Reads config.json, and adds the end ids of generation_config.json.
absl::StatusOr<ModelConfig> LoadModelConfig(const std::filesystem::path& folder);

}  // namespace cohort
