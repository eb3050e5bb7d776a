#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "model/config/quantization.h"
#include "model/config/vision_family.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

// A rotary embedding, with any scaling already applied.
struct RopeConfig {
  std::vector<float> frequencies;  // [head_dim / 2]
  // Which of a position's axes (time, height, width) turns each frequency. All 0 for text models.
  std::vector<int64_t> axes;
  float amplitude = 1;  // Multiplies cos and sin.
};

// What a layer is made of. layer_shape.cc has each one's sizes, and model/decoder its code.
enum class PartType { kAttention, kMlp };

struct LayerConfig {
  int window = 0;  // A query sees keys with query - key < window. 0 is unlimited.
  int rope = 0;    // An index into ModelConfig::ropes.
  PartType mixer = PartType::kAttention;
  PartType feed_forward = PartType::kMlp;
};

// Everything that tells one supported model from another.
struct ModelConfig {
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
  bool output_norms = false;                 // The outputs of attention and MLP are normalised too.
  std::optional<Quantization> quantization;  // Of the layers' linear modules.

  // What stands before "layers.0" in a checkpoint's tensor names and in PEFT's module names.
  std::string tensor_prefix = "model.";
  std::string module_prefix = "model.";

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
