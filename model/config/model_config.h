#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

// A rotary embedding, with any scaling already applied.
struct RopeConfig {
  std::vector<float> frequencies;  // [head_dim / 2]
  // Which of a position's axes (time, height, width) turns each frequency. All 0 for text models.
  std::vector<int64_t> axes;
  float amplitude = 1;  // Multiplies cos and sin.
};

struct LayerConfig {
  int window = 0;  // A query sees keys with query - key < window. 0 is unlimited.
  int rope = 0;    // An index into ModelConfig::ropes.
};

// Qwen3-VL's tower.
struct VisionConfig {
  int depth = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int num_heads = 0;
  int patch_size = 0;
  int temporal_patch_size = 0;
  int merge_size = 0;
  int num_position_embeddings = 0;
  std::vector<int> deepstack_blocks;
  int32_t image_token_id = 0;
  int32_t video_token_id = 0;
  int32_t vision_start_token_id = 0;
  int32_t vision_end_token_id = 0;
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
  bool output_norms = false;  // The outputs of attention and MLP are normalised too.

  // What stands before "layers.0" in a checkpoint's tensor names and in PEFT's module names.
  std::string tensor_prefix = "model.";
  std::string module_prefix = "model.";

  // Any of these ends a completion.
  std::vector<int32_t> end_token_ids;
  std::optional<VisionConfig> vision;
};

// Takes config.json as transformers 4 or 5 writes it.
absl::StatusOr<ModelConfig> ParseModelConfig(const Json& config);

// Reads config.json, and adds the end ids of generation_config.json.
absl::StatusOr<ModelConfig> LoadModelConfig(const std::filesystem::path& folder);

}  // namespace cohort
